"""The way out: each outcome waits for its turn in its stream, then goes to the producer and to consumers."""
