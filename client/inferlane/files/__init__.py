"""Files to requests and results to files, as `inferlane send` and `inferlane consume` do it."""

from inferlane.files._inputs import read_inputs
from inferlane.files._item import Item
from inferlane.files._outputs import write_outputs, write_transforms
from inferlane_schemas.labels import read_labels

__all__ = ["Item", "read_inputs", "read_labels", "write_outputs", "write_transforms"]
