"""The recorder, its schedule, its background writer, and the stack of active recorders."""
