"""What a model carries from one request of a stream to the next: its `state` and `context` tables.

A worker remembers nothing about a stream. The state arrives with each job as one opaque tensor, and leaves
with each answer (`blob`). In between, each of its slots is one more input and one more output of the model,
so batching treats it like any other tensor. `stepping` makes such a model from a graph, once `tables` has
checked the configuration against that graph.
"""
