"""The state that models and functions carry from one request of a stream to the next."""
