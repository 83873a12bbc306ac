"""The `tb-layerview` command, one file for each of its commands."""
