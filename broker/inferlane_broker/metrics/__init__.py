"""Turns the broker's counters into Prometheus metrics."""
