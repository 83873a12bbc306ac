"""Finds a run's records on disk."""


def event_file(directory):
    """The one file of a run with one segment. The copies for TensorBoard's own tabs lie elsewhere."""
    (file,) = directory.glob("**/layerview/*/*tfevents*")
    return file
