"""Users' Python functions, which a worker serves as the nodes of pipelines."""
