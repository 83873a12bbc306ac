"""The queue and the thread between training and the storage, and what happens when that fails."""
