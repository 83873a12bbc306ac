"""Images, embeddings and graphs, for TensorBoard's own tabs."""
