"""Prometheus metrics: the loop copies them into a snapshot (`export`), which `scrape` serves as text."""
