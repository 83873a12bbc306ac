"""One adapter for each array library, loaded only once the user has imported that library."""
