"""Turns a graph with `state` or `context` into a step: request and slots in, results and slots out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.models.model import Execute
from inferlane_worker.models.slots import Carried, Context, Like, Slot
from inferlane_worker.models.state.tables import check_context, check_pair, check_row_axes
from inferlane_worker.models.verdict import Verdict


@dataclass(frozen=True)
class Stepping:
    """A graph as it is served. Without state, that is the graph as it is."""

    # What callers send and get.
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    # Their order does not depend on the order of the tables.
    slots: tuple[Slot, ...]
    # The graph's verdict, with the slots of contexts added.
    verdict: Verdict
    # The axis of a request that counts its rows, as far as it is known.
    rows: Like | None
    _graph_outputs: tuple[str, ...]

    @property
    def output_names(self) -> list[str]:
        return [*(port.name for port in self.outputs), *(slot.output for slot in self.slots)]

    def around(self, run: Execute) -> Execute:
        """Takes `inputs` and the slots, and gives `outputs` and then the slots' next values."""
        if not self.slots:
            return run
        contexts = [(s.name, s.port.name, s.length) for s in self.slots if isinstance(s, Context)]
        from_graph = self.output_names[: len(self.output_names) - len(contexts)]
        positions = [self._graph_outputs.index(name) for name in from_graph]

        def step(feed: Mapping[str, Array]) -> list[Array]:
            whole, tails = dict(feed), []
            for slot, name, length in contexts:
                whole[name] = np.concatenate((whole.pop(slot), whole[name]), axis=-1)
                tails.append(whole[name][..., -length:])
            outputs = run(whole)
            return [outputs[position] for position in positions] + tails

        return step


def plan_steps(
    config: ModelConfig, inputs: Sequence[Port], outputs: Sequence[Port], verdict: Verdict
) -> Stepping:
    """Raises SetupError for a table that does not fit. Its names must have passed `check_names`."""
    check_row_axes(config, outputs)
    ports, produced = {port.name: port for port in inputs}, {port.name: port for port in outputs}
    for name, output in config.state.items():
        check_pair(ports[name], produced[output])
    for name, length in config.context.items():
        check_context(ports[name], length)
    sent = tuple(_as_sent(port, config.context) for port in inputs if port.name not in config.state)
    if verdict.batched:
        axes = verdict.axes(verdict.row_inputs)
    else:
        pairs = [(ports[name], produced[output]) for name, output in config.state.items()]
        stated = {name: axis for name, axis in config.row_axis.items() if name in ports}
        axes = _named_axes(sent, pairs, stated)
    with_rows = [port.name for port in sent if port.name in axes and port.shape and not port.optional]
    rows = Like(with_rows[0], axes[with_rows[0]]) if with_rows else None
    carried = [
        _carried(ports[name], output, axes.get(name) if rows else None, rows)
        for name, output in sorted(config.state.items())
    ]
    contexts = [Context(ports[name], size, axes.get(name)) for name, size in sorted(config.context.items())]
    results = tuple(port for port in outputs if port.name not in config.state.values())
    return Stepping(sent, results, (*carried, *contexts), _with(verdict, contexts), rows, tuple(produced))


def _as_sent(port: Port, context: Mapping[str, int]) -> Port:
    if port.name not in context or not port.shape or isinstance(port.shape[-1], str):
        return port
    return structs.replace(port, shape=(*port.shape[:-1], port.shape[-1] - context[port.name]))


def _named_axes(
    sent: Sequence[Port], pairs: Sequence[tuple[Port, Port]], stated: Mapping[str, int]
) -> dict[str, int]:
    """The row axes of a graph that is not batched: as `stated`, or else by the names of free axes."""
    shaped = [port for port in sent if port.shape and not port.optional]
    main = next((port for port in shaped if port.name in stated), shaped[0] if shaped else None)
    if not (main and main.shape):
        return {}
    axes = {main.name: stated.get(main.name, 0)}
    symbol = main.shape[axes[main.name]]
    for port, output in pairs if isinstance(symbol, str) and symbol != "?" else ():
        # An axis that grows may have that name too, but then its output has another.
        for axis, sizes in enumerate(zip(port.shape or (), output.shape or (), strict=False)):
            if sizes == (symbol, symbol):
                axes.setdefault(port.name, axis)
    return axes | dict(stated)


def _carried(port: Port, output: str, row_axis: int | None, rows: Like | None) -> Carried:
    start = tuple(
        rows if axis == row_axis else size if isinstance(size, int) else None
        for axis, size in enumerate(port.shape or ())
    )
    return Carried(port, output, row_axis, start)


def _with(verdict: Verdict, contexts: Sequence[Context]) -> Verdict:
    """A context has rows where its input has them."""
    axes = {c.name: verdict.axis(c.port.name) for c in contexts if c.port.name in verdict.row_inputs}
    return replace(
        verdict,
        row_inputs=(*verdict.row_inputs, *axes),
        row_outputs=(*verdict.row_outputs, *axes),
        other_axes={**verdict.other_axes, **{name: axis for name, axis in axes.items() if axis}},
    )
