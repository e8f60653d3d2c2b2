"""Applies changes to the configuration and the model files while a service runs."""
