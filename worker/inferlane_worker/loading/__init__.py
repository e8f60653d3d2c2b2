"""From a file to a `Model`: reading, the runtime session, and the verdict on batching."""
