"""The Inferlane client. Public: the names in `__all__`, `inferlane.files` and `inferlane.detection`."""

from typing import TYPE_CHECKING

from inferlane.client import Client
from inferlane.result import Result
from inferlane.stream import Stream, Subscription
from inferlane.transform import Transform
from inferlane_schemas.arrays.frame import Frame
from inferlane_schemas.errors import InferenceError

if TYPE_CHECKING:
    from inferlane.async_client import AsyncClient
    from inferlane.async_stream import AsyncStream, AsyncSubscription

    __version__: str

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "AsyncSubscription",
    "Client",
    "Frame",
    "InferenceError",
    "Result",
    "Stream",
    "Subscription",
    "Transform",
]

Frame.__module__ = InferenceError.__module__ = __name__


def __getattr__(name: str) -> object:
    """Import asyncio and the package's metadata only for programs that use them, as both are slow to load."""
    if name == "__version__":
        from importlib.metadata import version

        return version("inferlane")
    if name not in __all__:
        raise AttributeError(f"module 'inferlane' has no attribute {name!r}")
    from inferlane import async_client

    return getattr(async_client, name)
