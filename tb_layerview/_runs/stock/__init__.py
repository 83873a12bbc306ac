"""Logs of the stock Keras callback, `tf.summary` and PyTorch's `SummaryWriter`, read as runs."""
