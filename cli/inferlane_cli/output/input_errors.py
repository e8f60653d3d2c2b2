"""Why streams have no input. The broker's status has only the error's code, and their results say more."""

import time
from contextlib import ExitStack, suppress
from typing import Any

from inferlane import Client, InferenceError
from inferlane_schemas.errors import UPSTREAM

# A source that is down says why once a second.
_WAIT_S = 1.5
_POLL_S = 0.05
_MAX_STREAMS = 64


def input_errors(client: Client, status: dict[str, Any]) -> dict[str, str]:
    """The next error's message, for each stream that fails as `upstream` and soon does so again."""
    names = [stream["name"] for stream in status["streams"] if stream["failing"] == UPSTREAM]
    found = {}
    with ExitStack() as stack, suppress(InferenceError):
        subscriptions = {
            name: stack.enter_context(client.subscribe(name, timeout_s=_POLL_S))
            for name in names[:_MAX_STREAMS]
        }
        until = time.monotonic() + _WAIT_S
        while subscriptions and time.monotonic() < until:
            for name, results in list(subscriptions.items()):
                with suppress(TimeoutError):
                    result = next(results, None)
                    if result and result.error and result.error.code == UPSTREAM:
                        found[name] = result.error.message
                    del subscriptions[name]
    return dict(sorted(found.items()))
