"""Makes each candidate, loads it as a worker would, and judges it against the original."""

import dataclasses
from collections.abc import Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path

import onnx
from msgspec.structs import replace

from inferlane_cli.commands.optimize import judging
from inferlane_cli.commands.optimize.candidates import Maker, candidates, quietly
from inferlane_cli.commands.optimize.graphs import served_graph
from inferlane_cli.commands.optimize.precisions import PRECISIONS, Settings, on_device
from inferlane_cli.commands.optimize.samples import Sample, divide, read_samples
from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.errors import SetupError, printable, quoted
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.devices.session import reason
from inferlane_worker.loading.load import load_model
from inferlane_worker.models.model import ExecutionError, Model

# A smaller gain is not worth a second file, and may be noise.
LEAST_SPEEDUP = 1.1
# Speeds within this factor are a tie, which the smaller error wins.
_TIE = 1.05


@dataclass(frozen=True)
class Candidate:
    name: str
    # Why it does not qualify.
    fault: str | None
    # Both are None if the candidate could not be made or executed.
    speedup: float | None = None
    closeness: judging.Closeness | None = None
    batched: bool = False
    # It is fast and safe, and only its outputs are too far off.
    near_miss: bool = False
    # For a precision, which needs no new file.
    settings: Settings | None = None


class Search:
    def __init__(
        self, name: str, config: ModelConfig, sources: Sequence[str], tolerance: judging.Tolerance
    ) -> None:
        if config.state or config.context or config.constants:
            raise SetupError(
                f"{quoted(name)} has state, context or constants, and optimize judges single executions of "
                f"the file; give it {printable(str(config.path))} itself, with samples that hold every input"
            )
        self._name, self._tolerance = name, tolerance
        # Even with `batching = "on"`, each candidate is tested for whether its rows are independent.
        config = replace(config, precision=None)
        self._config = replace(config, batching="auto")
        self.original = load_model(name, config if config.batching == "on" else self._config, "cpu", 1)
        self.must_batch = self.original.verdict.batched and config.batching != "off"
        self.calibrating, self.judging = divide(read_samples(self.original, sources))
        self._expected = [self._original_outputs(sample) for sample in self.judging]
        for sample in self.calibrating:
            self._original_outputs(sample)
        if tolerance.min_agreement is not None and judging.scores_of(self._expected[0]) is None:
            raise SetupError(f"{quoted(name)} gives no class scores for --min-agreement; use --max-error")
        self.stopwatch = judging.Stopwatch(self.original, self.judging, self.must_batch)
        self._graph = served_graph(config)

    def _original_outputs(self, sample: Sample) -> judging.Outputs:
        try:
            return judging.outputs_of(self.original, sample.feed)
        except ExecutionError as error:
            raise SetupError(printable(f"{sample.source}: the model fails on it: {error}")) from None

    def run(self, folder: Path) -> Iterator[Candidate]:
        """Each candidate is left in `folder`, as its name and `.onnx`."""
        for name, make in candidates(self._graph, [s.feed for s in self.calibrating], folder).items():
            if candidate := self._try(name, make, folder / f"{name}.onnx"):
                yield candidate

    def run_precisions(self, device: str) -> Iterator[Candidate]:
        for precision in PRECISIONS:
            try:
                with on_device(device, self.original, self._config) as child:
                    tried = child.run(
                        precision, [sample.feed for sample in self.judging], self.stopwatch.feed
                    )
            except (SetupError, ExecutionError, BrokenProcessPool) as error:
                cause = str(error).removeprefix(f"model {quoted(self._name)}: ")
                yield Candidate(precision, f"does not run: {cause[:300]}")
                continue
            unfit = f"not safe to batch: {tried.unbatched}" if self.must_batch and tried.unbatched else None
            closeness = judging.compare(self._expected, tried.outputs)
            candidate = self._judged(precision, unfit, tried.speedup, closeness, not tried.unbatched)
            yield dataclasses.replace(candidate, settings=tried.settings)

    def _try(self, name: str, make: Maker, path: Path) -> Candidate | None:
        try:
            with quietly():
                if (proto := make()) is None:
                    return None
            # The metadata may say how frames are prepared, and not every tool keeps it.
            onnx.helper.set_model_props(proto, dict(self.original.metadata))
            onnx.save(proto, path)
        # The runtime's tools share no exception type, and one that fails says nothing about the others.
        except Exception as error:
            return Candidate(name, f"could not be made: {reason(error)[:300] or type(error).__name__}")
        try:
            model = load_model(self._name, replace(self._config, path=path), "cpu", 1)
            closeness = judging.compare(
                self._expected, [judging.outputs_of(model, sample.feed) for sample in self.judging]
            )
            speedup = self.stopwatch.speedup(model)
        except (SetupError, ExecutionError, KeyError) as error:
            return Candidate(name, f"does not run: {str(error)[:300]}")
        return self._judged(name, self._unfit(model), speedup, closeness, model.verdict.batched)

    def _judged(
        self, name: str, unfit: str | None, speedup: float, closeness: judging.Closeness, batched: bool
    ) -> Candidate:
        slow = None if speedup >= LEAST_SPEEDUP else f"not {LEAST_SPEEDUP - 1:.0%} faster"
        unusable = unfit or slow
        fault = unusable or self._tolerance.fault(closeness)
        return Candidate(name, fault, speedup, closeness, batched, bool(fault and not unusable))

    def _unfit(self, model: Model) -> str | None:
        """Why this candidate could not replace the original, if it could not."""
        if _interface(model) != _interface(self.original):
            return "its inputs or outputs differ"
        if self.must_batch and not model.verdict.batched:
            return f"not safe to batch: {model.verdict.reason}"
        try:
            ModelReplica(model)
        except SetupError as error:
            return str(error)
        return None


def _interface(model: Model) -> tuple[object, ...]:
    return set(model.inputs), [(port.name, port.dtype) for port in model.outputs]


def best(tried: Sequence[Candidate]) -> Candidate | None:
    fit = [(c.speedup, c.closeness.error, c) for c in tried if not c.fault and c.speedup and c.closeness]
    fastest = max((speedup for speedup, _, _ in fit), default=0.0)
    tied = [(error, candidate) for speedup, error, candidate in fit if speedup * _TIE >= fastest]
    return min(tied, key=lambda pair: pair[0])[1] if tied else None
