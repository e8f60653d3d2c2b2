"""Publishes the results of named streams to MQTT, or to Redis or Valkey streams.

`run.py` starts a thread for each stream in `reading.py`, and one for the server in `sending.py`. They meet in
`outbox.py`, which makes the decisions and has no socket or clock. `mqtt.py` and `redis_streams.py` each
implement `server.py`. `heartbeat.py` shows the sink's health to the broker.
"""
