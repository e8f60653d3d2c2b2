"""The graph that a pipeline's configuration describes, and the checks on its connections."""
