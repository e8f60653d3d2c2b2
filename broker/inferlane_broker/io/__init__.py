"""The broker's sockets and its loop. All that reads the clock or the network is here."""
