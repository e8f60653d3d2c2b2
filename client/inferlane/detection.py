"""Boxes from a detector's raw outputs. With `detect=True`, a worker does this and maps them to the frame."""

from inferlane_schemas.detection.decoding import decode
from inferlane_schemas.detection.suppression import nms

__all__ = ["decode", "nms"]
