"""Whether a model is batched, and where its tensors have their rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Verdict:
    """Whether requests may share a batch, and which tensors then carry rows.

    Inputs outside `row_inputs` must be equal for requests to share a batch. Outputs outside `row_outputs`
    do not depend on the rows, and go whole to every request.
    """

    batched: bool
    reason: str
    row_inputs: tuple[str, ...] = ()
    row_outputs: tuple[str, ...] = ()
    # A model exported for exactly this many rows; shorter batches are filled with copies of their last row.
    fixed_rows: int | None = None
    # The row axis of each input and output that has its rows on another axis than the first.
    other_axes: Mapping[str, int] = field(default_factory=dict)

    def axis(self, name: str) -> int:
        """The row axis of an input or output that has rows."""
        return self.other_axes.get(name, 0)

    def axes(self, names: Iterable[str]) -> dict[str, int]:
        return {name: self.axis(name) for name in names}
