"""Files to requests and results to files, as `inferlane send` and `inferlane consume` do it."""

from inferlane.files.inputs import Item, read_inputs
from inferlane.files.labels import read_labels
from inferlane.files.outputs import OutputFormat, write_outputs
from inferlane_schemas.topk import Ranked, top_k

__all__ = ["Item", "OutputFormat", "Ranked", "read_inputs", "read_labels", "top_k", "write_outputs"]
