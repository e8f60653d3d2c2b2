"""Keeps TensorRT's engines on disk: where, under which name, and who builds one."""

import fcntl
import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from inferlane_worker.devices.names import TENSORRT, TF32_VARIABLE, is_on
from inferlane_worker.devices.providers import Providers
from inferlane_worker.models.files.reading import Source

_ENABLE, _PATH, _PREFIX = "trt_engine_cache_enable", "trt_engine_cache_path", "trt_engine_cache_prefix"


def with_cache(options: Mapping[str, str]) -> tuple[dict[str, str], str | None]:
    """The options, with the cache on unless they turn it off; and a note if it cannot be."""
    if not is_on(options.get(_ENABLE, "True")):
        return dict(options), None
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(options.get(_PATH) or Path(home, "inferlane", "tensorrt"))
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    # A folder of engines that were built beforehand may well be read-only.
    if os.access(folder, os.R_OK if options.get(_PATH) else os.W_OK):
        return {**options, _ENABLE: "True", _PATH: str(folder)}, None
    note = f"its engine is built at each start, as {folder} cannot be written; set {_PATH}"
    return {**options, _ENABLE: "False"}, note


def with_cache_key(providers: Providers, source: Source) -> Providers:
    """Name the cached engines after all that they are built from.

    onnxruntime's own names leave out the weights, so a new version would be served by the old one's engine.
    The version covers the files. The digest covers the graph as it was rewritten, and the settings.
    """
    provider, options = providers[0]
    if provider != TENSORRT:
        return providers
    settings = sorted((name, value) for name, value in options.items() if name not in ("device_id", _PATH))
    digest = hashlib.sha256(source.data)
    digest.update(repr((settings, os.environ.get(TF32_VARIABLE))).encode())
    prefix = f"{options.get(_PREFIX) or 'inferlane'}_{source.version}_{digest.hexdigest()[:12]}"
    return [(provider, options | {_PREFIX: prefix}), *providers[1:]]


def cached_files(providers: Providers) -> str | None:
    """What the paths of this session's files in the cache begin with, for providers that have their key."""
    provider, options = providers[0]
    if provider != TENSORRT or not is_on(options.get(_ENABLE)):
        return None
    return str(Path(options.get(_PATH, ""), options[_PREFIX]))


@contextmanager
def sole_builder(providers: Providers) -> Iterator[None]:
    """Workers that want the same engine take turns. One builds, and none reads a half-written file."""
    with ExitStack() as stack:
        if start := cached_files(providers):
            # The folder may be read-only, and some network file systems cannot lock.
            with suppress(OSError):
                fcntl.flock(stack.enter_context(Path(f"{start}.lock").open("a")), fcntl.LOCK_EX)
        yield
