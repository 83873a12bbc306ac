"""One open run: its step, its resume, its workers, its schedule and its notes."""
