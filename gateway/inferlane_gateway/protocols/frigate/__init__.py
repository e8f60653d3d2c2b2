"""Frigate's `zmq` detector protocol."""
