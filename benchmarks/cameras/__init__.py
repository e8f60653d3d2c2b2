"""RTSP cameras through a light detector, beside a plain script."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
