"""From tensors to histograms. A library's adapter is loaded only once the user has imported it."""
