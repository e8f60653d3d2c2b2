"""`inferlane bench`: latency against load, for one model."""
