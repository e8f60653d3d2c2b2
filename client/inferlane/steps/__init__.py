"""Built-in functions for the nodes of pipelines, named as in `function = "inferlane.steps:track"`."""

from inferlane.steps._crop import Crop as crop
from inferlane.steps._track import Track as track
from inferlane.steps._zones import Zones as zones

__all__ = ["crop", "track", "zones"]
