"""Finds the inputs and outputs that look like a model's state, such as `h0` and `hn`."""

import re
from collections.abc import Sequence

from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import STRING
from inferlane_worker.models.state.tables import can_feed

_Stem = tuple[str, ...]

# Words that say on which side of a step a tensor is, and not which tensor it is.
_BEFORE = {"i", "in", "init", "initial", "input", "last", "old", "prev", "previous"}
_AFTER = {"final", "n", "new", "next", "o", "out", "output", "updated"}
# A model's first input is nearly always its data. It is taken for state only with one of these in its name.
_STATE_WORDS = {"c", "cache", "cell", "h", "hidden", "memory", "state", "states"}


def suggested_state(inputs: Sequence[Port], outputs: Sequence[Port]) -> dict[str, str]:
    """A `state` table of the pairs that agree in dtype, shape and name. Equal shapes alone say nothing."""
    table: dict[str, str] = {}
    for place, port in enumerate(inputs):
        if port.shape is None or port.dtype == STRING or not (place or _STATE_WORDS & {*_words(port.name)}):
            continue
        free = [out for out in outputs if out.name not in table.values() and can_feed(out, port)]
        for stem in _input_stems(port.name):
            matches = [out.name for out in free if out.name != port.name and stem in _output_stems(out.name)]
            if len(matches) == 1:
                table[port.name] = matches[0]
                break
    # Callers must be left something to send, and something to get.
    return table if len(table) < min(len(inputs), len(outputs)) else {}


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.replace("past_key_values", "past"))
    words = re.findall(r"[a-z]+|\d+", spaced.lower())
    return ["cache" if word in ("past", "present") else word for word in words]


def _input_stems(name: str) -> list[_Stem]:
    """The name without its side; then also without a last 0, which may be a layer or the time."""
    stem = tuple(word for word in _words(name) if word not in _BEFORE)
    stems = [stem, stem[:-1]] if stem[-1:] == ("0",) else [stem]
    return [each for each in stems if not all(word.isdecimal() for word in each)]


def _output_stems(name: str) -> list[_Stem]:
    stem = tuple(word for word in _words(name) if word not in _AFTER)
    return [stem, tuple(word.removesuffix("n") if word in ("hn", "cn", "staten") else word for word in stem)]
