"""Frigate's `zmq` detector protocol: handshakes, detections and model uploads."""
