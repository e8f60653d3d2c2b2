"""The broker's sockets and its loop: the only code that uses the network, and the source of `now`."""
