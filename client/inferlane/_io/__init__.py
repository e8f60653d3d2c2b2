"""Sockets, threads, the event loop and signals. All that reads the clock or the network is here."""
