"""Graphs of models and functions, and the windows and joins in front of them."""
