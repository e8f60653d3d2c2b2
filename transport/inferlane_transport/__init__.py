"""What broker, worker and client share in behaviour. Not public API.

Most of it is how processes reach each other: addresses, sockets, keys, polling and shared memory. `timers`,
`overflow` and `turns` hold rules that more than one process applies.
"""
