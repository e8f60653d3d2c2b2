"""Boxes from the raw outputs of object detectors, for workers and for `inferlane.detection`."""
