"""The size of the frames that a node's inputs come from, which is what boxes among them are measured in."""

from collections.abc import Iterable

from inferlane_schemas.pipelines.graph import Node
from inferlane_schemas.wire.common import Signature

Size = tuple[int, int]


def frame_size(node: Node, given: Signature, before: Iterable[Size | None]) -> Size | None:
    """That of the node's own frames, or else of the nodes before it. None unless there is exactly one.

    An encoded image's size is not known here. A detector that is given tensors gives boxes in their pixels.
    """
    sizes = {(spec.image.width, spec.image.height) for spec in given if spec.image}
    if not (sizes or node.config.detect):
        sizes = set(filter(None, before))
    return sizes.pop() if len(sizes) == 1 and (0, 0) not in sizes else None
