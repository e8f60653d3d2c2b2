"""What a source's `url` stands for."""

import os
from pathlib import Path

from inferlane_schemas.config.tables import SourceConfig
from inferlane_schemas.config.urls import expanded, scheme_of


def location_of(config: SourceConfig) -> Path | str:
    """The path of a file or a device, or else the URL with its secrets. Raises SetupError."""
    url = expanded(config.url)
    # Unlike Path's method, this one leaves the name of an unknown user as it is.
    return url if scheme_of(url) else (config.folder or Path()) / os.path.expanduser(url)  # noqa: PTH111


def is_device(path: Path) -> bool:
    """Goes by the path too, since a camera may be plugged in later."""
    return path.is_char_device() or (path.is_relative_to("/dev") and not path.is_file())
