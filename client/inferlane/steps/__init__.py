"""Functions for the nodes of pipelines."""
