"""The stored format, which docs/format.md describes. Nothing outside this package knows it."""
