"""The worker's process, threads and sockets, which drive `Worker` with real messages and real time."""
