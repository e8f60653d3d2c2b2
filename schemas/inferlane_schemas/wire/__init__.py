"""The messages that clients, brokers and workers exchange, and their encoding. Nothing here needs numpy."""
