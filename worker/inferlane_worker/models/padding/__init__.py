"""Lets requests of different lengths share a batch, where that leaves their answers unchanged."""
