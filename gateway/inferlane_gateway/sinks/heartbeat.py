"""Shows a sink's health as a named stream of skips, which `status`, the metrics and the alerts all cover."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from inferlane import Client, InferenceError
from inferlane_schemas.config.sinks import SINK_PREFIX

# A stream must name a model, although a skip never reaches it.
_NO_MODEL = "(sink)"
# The broker calls a stream failing after three errors in a row, and `status` waits 1.5 s for the next one.
_FAILING_EVERY_S = 1.0
# A stream counts as silent after 30 s.
_HEALTHY_EVERY_S = 10.0


def send_heartbeats(
    client: Client, sink: str, trouble: Callable[[], str | None], stopping: threading.Event
) -> None:
    """Until `stopping`, send the stream `sink:NAME` a skip now and then, with the trouble as its error."""
    while not stopping.is_set():
        # The stream is refused while a second copy of the sink has its name, and is then opened anew.
        with suppress(InferenceError), client.stream(_NO_MODEL, SINK_PREFIX + sink, results=False) as stream:
            healthy_due = -math.inf
            while not stopping.wait(_FAILING_EVERY_S):
                why, now = trouble(), time.monotonic()
                if why or now >= healthy_due:
                    stream.skip(error=why)
                    healthy_due = -math.inf if why else now + _HEALTHY_EVERY_S
        stopping.wait(_HEALTHY_EVERY_S)
