"""The subscribing side: merges what the brokers send for a named stream, and finds its gaps."""
