"""What broker, worker and client share: messages, tensors, errors and configuration. Not public API."""
