"""What models and functions share while they are in service: measured cost, credit and an offer."""
