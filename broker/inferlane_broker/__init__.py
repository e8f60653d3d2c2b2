"""The broker: admits, queues, dispatches, orders and publishes. Not public API."""
