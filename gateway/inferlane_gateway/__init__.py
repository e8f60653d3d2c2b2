"""Serves clients that speak other protocols, as an ordinary client of the broker."""

import logging

log = logging.getLogger("inferlane.gateway")
