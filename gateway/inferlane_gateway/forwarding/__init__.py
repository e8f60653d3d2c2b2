"""Sends the requests of every protocol to the broker, through one ordinary client."""
