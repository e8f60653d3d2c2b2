"""Serves callers that speak other protocols, as an ordinary client of the broker. See server.py."""

import logging

log = logging.getLogger("inferlane.gateway")
