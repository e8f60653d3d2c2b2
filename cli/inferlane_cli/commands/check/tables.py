"""What `check` reports of a model's `state`, `context` and `constants`, which callers are not told."""

from typing import Any

import msgspec

from inferlane_cli.commands.check.pairing import suggested_state
from inferlane_worker.models.model import Model
from inferlane_worker.models.slots import Carried

# Silero's voice detector takes a chunk of any length. Without its context it hears nothing, and says nothing.
_SILERO_PORTS = {"input", "state", "sr", "output", "stateN"}
_SILERO_TABLES = {"context": {"input": 64}, "constants": {"sr": 16000}}


def tables_of(model: Model) -> dict[str, Any]:
    """The tables that the model has, and under `suggested_state` a `state` table with what it lacks."""
    config = model.config
    state = [
        msgspec.to_builtins(slot.port) | {"output": slot.output, "row_axis": slot.row_axis}
        for slot in model.slots
        if isinstance(slot, Carried)
    ]
    pairs = suggested_state(model.inputs, model.outputs)
    pairs = {name: output for name, output in pairs.items() if name not in config.context}
    tables = {
        "state": state,
        "context": config.context,
        "constants": config.constants,
        "suggested_state": pairs and config.state | pairs,
    }
    ports = {port.name for port in (*model.inputs, *model.outputs)}
    if ports.union(config.state, config.state.values(), config.constants) == _SILERO_PORTS:
        tables["suggested_for_silero"] = {
            key: each for key, each in _SILERO_TABLES.items() if not tables[key]
        }
    return {key: table for key, table in tables.items() if table}
