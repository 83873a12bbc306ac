"""Rules that turn a run into findings, one file for each family."""
