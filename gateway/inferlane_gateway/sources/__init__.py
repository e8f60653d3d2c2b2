"""Reads cameras and files, and sends their frames as named streams.

Each source has a process of its own, with four threads:

- `connection.py` reads packets as they come, into `backlog.py`, so that none waits in a socket.
- `reader.py` connects, decodes, and passes on the frames that `timing.py` chooses.
- `run.py` reports each outage to the stream, as `health.py` decides. `sender.py` owns the stream.
- `broker_watch.py` logs when no broker answers.
"""
