"""Lets requests of different lengths share a batch, where that leaves their answers unchanged."""

from inferlane_worker.models.padding.resolve import padding_for

__all__ = ["padding_for"]
