"""`inferlane bench`: measures one model's latency at rising request rates."""
