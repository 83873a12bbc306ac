"""`Recorder`, the stack of active sessions, and logging from compiled code."""
