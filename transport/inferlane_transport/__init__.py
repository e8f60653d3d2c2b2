"""How processes reach each other: sockets, keys, polling and shared memory. Not public API."""
