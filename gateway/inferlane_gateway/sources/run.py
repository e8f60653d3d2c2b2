"""Checks a source's table, and runs the source."""

import os
import threading
import time
from importlib.util import find_spec

from inferlane import Client
from inferlane.files._urls import check_url
from inferlane_gateway import log
from inferlane_gateway.sources.broker_watch import watch_brokers
from inferlane_gateway.sources.health import Health
from inferlane_gateway.sources.location import is_device, location_of
from inferlane_gateway.sources.sender import Sender
from inferlane_schemas.config.tables import SourceConfig
from inferlane_schemas.config.urls import shown
from inferlane_schemas.errors import SetupError, quoted

# The broker calls a stream failing after three errors in a row, so `status` shows an outage within 3 s.
_REPORT_EVERY_S = 1.0


def check_source(name: str, config: SourceConfig) -> None:
    """Raises SetupError. Uses no network, and loads no decoder."""
    try:
        if not find_spec("av"):
            raise SetupError("reading video needs the vision extra; run pip install 'inferlane[vision]'")
        if isinstance(location := location_of(config), str):
            check_url(location)
        elif not (os.path.isfile(location) or is_device(location)):  # noqa: PTH113
            raise SetupError(
                f"{shown(config.url)} is not a file; give a video's path, relative to the configuration, "
                "or a URL such as rtsp://camera/main"
            )
    except (SetupError, ValueError) as error:
        raise SetupError(f"source {quoted(name)}: {error}") from None
    except OSError as error:
        raise SetupError(
            f"source {quoted(name)}: cannot read {shown(config.url)}: {error.strerror}"
        ) from None


def run_source(name: str, config: SourceConfig, client: Client, stopping: threading.Event) -> None:
    """Send frames until `stopping`. Raises SetupError if only a new process can help."""
    from inferlane_gateway.sources.reader import Reader

    health, sender = Health(time.monotonic()), Sender(name, config, client)
    reader = Reader(location_of(config), config.fps, health, sender)
    sender.keep_open()
    # Nothing waits for this thread, since it may be stuck in a driver or a decoder.
    thread = threading.Thread(target=reader.run, args=(stopping,), name="decoder", daemon=True)
    thread.start()
    threading.Thread(target=watch_brokers, args=(client, stopping), name="brokers", daemon=True).start()
    place, logged = shown(config.url), None
    log.info("reading %s", place)
    while not stopping.wait(_REPORT_EVERY_S):
        now = time.monotonic()
        if health.is_hung(now) or not (thread.is_alive() or stopping.is_set()):
            raise SetupError(f"the decoder of {place} hangs or has failed")
        sender.keep_open()
        if trouble := health.trouble(now):
            sender.report(f"{place}: {trouble}")
        if trouble and trouble != logged:
            log.warning("%s: %s; still trying", place, trouble)
        elif logged and not trouble:
            log.info("%s gives frames again", place)
        logged = trouble
    sender.end()
