"""Runs a model on exactly the device that was asked for. Importing this folder loads no runtime."""
