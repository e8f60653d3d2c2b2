"""The protocols that the gateway speaks. imagezmq.py is the shortest example.

A protocol is an async context manager that listens while it is open. `serving` in server.py enters it if its
key in `GatewayConfig` is set. It checks its address and its callers with `Access`. For each request it must:

1. Take a `Reservation` from `forwarder.budget.admit`, and release that however the request ends.
2. Look the model up in `forwarder.models`, and decode the request into a feed.
3. Await `forwarder.submit`, keeping no reference to the feed. Cancel the future if the caller goes away.
4. Encode the outcome at once. Give the bytes to `Reservation.keep` unless they can be written immediately.
"""
