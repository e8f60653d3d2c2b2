"""From a file to a `Model`. `load.load_model` inspects the graph, opens a session, and runs trial inputs."""
