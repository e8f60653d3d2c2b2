"""Text in and embeddings or scores out, around a model that takes tokens."""
