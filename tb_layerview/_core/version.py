"""The release's version, which setup.py reads too."""

VERSION = "0.2.0"
