"""Publishes the results of named streams to MQTT, or to Redis or Valkey streams."""
