"""Prepares frames as a model's input. Importing this folder loads neither OpenCV nor Pillow.

A `Recipe` says how, and `target.resolve` completes it for one input. `ImagePreparer` then applies `geometry`
and `pixels` to each package.
"""
