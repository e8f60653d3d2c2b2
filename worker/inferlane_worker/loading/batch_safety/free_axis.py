"""Rewrites a graph that was exported for a fixed number of rows so that it takes any number."""

import itertools
from collections.abc import Sequence

from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.loading.batch_safety.rules.trace import trace
from inferlane_worker.loading.batch_safety.rules.values import Edit
from inferlane_worker.models.files.protos import GraphProto, ModelProto, NodeProto, make_node
from inferlane_worker.models.files.reading import subgraphs
from inferlane_worker.models.verdict import Verdict

_PREFIX = "free_batch_axis/"


def free_batch_axis(proto: ModelProto, inputs: Sequence[Port], verdict: Verdict) -> None:
    """Free the declared axes, and compute from the input each size that had the row count written in."""
    graph = proto.graph
    edits = trace(proto, inputs, verdict.axes(verdict.row_inputs), verdict.fixed_rows).edits
    if mixing := sorted(edit.node_output for edit in edits if edit.kind == "single"):
        raise SetupError(
            f"its batch axis cannot be freed: the node for {quoted(mixing[0])} would let a NaN or infinity "
            "reach other rows; remove free_batch_axis"
        )
    for value in (*graph.input, *graph.output):
        axes = value.type.tensor_type.shape.dim
        if len(axes) > verdict.axis(value.name) and value.name in (*verdict.row_inputs, *verdict.row_outputs):
            axes[verdict.axis(value.name)].dim_param = "N"
    main = verdict.row_inputs[0]
    _Editor(main, verdict.axis(main), verdict.fixed_rows or 1).edit(graph, sorted(edits, key=repr))


class _Editor:
    """Applies each `Edit`, by inserting nodes that compute a node's input from the real row count."""

    def __init__(self, row_input: str, row_axis: int, rows: int) -> None:
        self.row_input = row_input
        self.row_axis = row_axis
        self.rows = rows
        self.serial = itertools.count()
        self.added: list[NodeProto] = []

    def edit(self, graph: GraphProto, edits: Sequence[Edit]) -> None:
        # The runtime would fold these stale shapes into the graph.
        del graph.value_info[:]
        inserts = []
        for place, node in enumerate(graph.node):
            for inner in subgraphs(node):
                for value in (*inner.input, *inner.output):
                    for axis in value.type.tensor_type.shape.dim:
                        axis.Clear()
                self.edit(inner, edits)
            self.added = []
            for edit in edits:
                if edit.node_output in node.output[:1] and edit.position < len(node.input):
                    change = self._size if edit.kind == "size" else self._copies
                    node.input[edit.position] = change(node.input[edit.position], edit)
            inserts += [(place, added) for added in self.added]
        for place, added in reversed(inserts):
            graph.node.insert(place, added)

    def _node(self, operator: str, *inputs: str, **attributes: int | Sequence[int]) -> str:
        name = f"{_PREFIX}{next(self.serial)}"
        self.added.append(make_node(operator, inputs, name, **attributes))
        return name

    def _integers(self, values: Sequence[int]) -> str:
        return self._node("Constant", value=values)

    def _rows_at(self, edit: Edit) -> str:
        """A vector of ones, but for the number of rows at the edit's index."""
        rows = self._node("Gather", self._node("Shape", self.row_input), self._integers([self.row_axis]))
        parts = [rows if index == edit.index else self._integers([1]) for index in range(edit.length)]
        return self._node("Concat", *parts, axis=0)

    def _size(self, sizes: str, edit: Edit) -> str:
        exported = self._integers([self.rows if index == edit.index else 1 for index in range(edit.length)])
        return self._node("Mul", self._node("Div", sizes, exported), self._rows_at(edit))

    def _copies(self, tensor: str, edit: Edit) -> str:
        one_row = self._node("Gather", tensor, self._integers(range(edit.part)), axis=edit.index)
        return self._node("Tile", one_row, self._rows_at(edit))
