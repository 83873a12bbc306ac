"""Histograms, the layer tree and series: NumPy only, no I/O."""
