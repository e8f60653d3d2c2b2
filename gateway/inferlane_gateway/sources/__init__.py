"""Reads cameras and files, and sends their frames as named streams."""
