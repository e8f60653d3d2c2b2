"""The way out: outcomes are put in order, then sent to their producer and to consumers."""
