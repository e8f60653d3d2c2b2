"""Frames to a model's input. Importing this package loads neither OpenCV nor Pillow."""

from inferlane_worker.images.preparer import ImagePlan, check_images, preload_libraries

__all__ = ["ImagePlan", "check_images", "preload_libraries"]
