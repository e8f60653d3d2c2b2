"""Sockets, threads, the event loop and signals. Only this folder waits or uses the network."""
