"""The subscribing side: `merge` orders what the brokers send for a stream, and `gaps` finds what is lost."""
