"""The broker admits requests, hands them to workers, and sends their outcomes in order. Not public API."""
