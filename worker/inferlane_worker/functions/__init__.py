"""Users' Python functions, which pipelines run as nodes."""
