"""What every part shares: histograms, the layer tree, series and the guard. It needs only NumPy."""
