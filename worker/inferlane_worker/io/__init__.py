"""The worker's process, threads and sockets. All that reads the clock or the network is here."""
