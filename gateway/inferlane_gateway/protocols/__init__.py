"""The protocols that the gateway speaks. Each turns its callers' requests into Inferlane's."""
