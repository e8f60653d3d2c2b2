"""A client for commands, which tells at once when there is no broker."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from inferlane import Client
from inferlane_schemas.config import CLIENT_ENDPOINT
from inferlane_schemas.errors import SetupError

# Long enough for a service that was started in the same breath.
_FIRST_ANSWER_S = 3.0


@contextmanager
def connected(endpoints: list[str] | None, key: Path | None, broker_key: Path | None) -> Iterator[Client]:
    try:
        client = Client(endpoints or CLIENT_ENDPOINT, secret_key=key, broker_key=broker_key)
    except ValueError as error:
        raise SetupError(str(error)) from None
    try:
        client.status(timeout_s=_FIRST_ANSWER_S)
        yield client
    except BaseException:
        client.close(timeout_s=0)
        raise
    client.close()
