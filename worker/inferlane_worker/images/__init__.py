"""Frames to a model's input. Importing this package loads neither OpenCV nor Pillow."""

from inferlane_worker.images.preparer import ImagePreparer, check_images, preload_libraries

__all__ = ["ImagePreparer", "check_images", "preload_libraries"]
