"""Requests and replies over ZeroMQ, as both Frigate and imagezmq use them."""
