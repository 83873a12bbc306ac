"""From events to runs, whether they come from files or from TensorBoard's data provider."""
