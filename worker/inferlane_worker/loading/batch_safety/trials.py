"""Runs rows alone and together, and compares the results, to check that this device keeps rows apart."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from inferlane_schemas.arrays.tensors import Array, Feed
from inferlane_schemas.errors import quoted
from inferlane_worker.loading.samples import Sample
from inferlane_worker.models.model import Execute, ExecutionError
from inferlane_worker.models.rounding import same
from inferlane_worker.models.rows import first_row, rows_of
from inferlane_worker.models.verdict import Verdict

NO_TRIAL_INPUT = "no trial input runs through it"
_WORDS = np.array(["", "1", "2", "a", "The cat", "été"], dtype=object)
# Styles of row: the scale of its floats, and the limit of its integers. Modest rows are compared with their
# lone results. An extreme row is their neighbour, so that even a small leak from it shows.
_EXTREME = (1000.0, 100)
_MODEST = ((1.0, 8), (0.0, 1), (0.001, 3), (10.0, 2))
# A kernel that gives a neighbour a weight of 0 passes every finite trial. Signs alternate within a row, as a
# ReLU or a maximum would remove either infinity by itself.
_NOT_FINITE = {"NaN": (np.nan,), "infinity": (np.inf, -np.inf)}


@dataclass(frozen=True)
class BatchTrials:
    """The trials of one loaded model. A fault is returned as text, for `Verdict.reason`."""

    run: Execute
    verdict: Verdict
    outputs: Sequence[str]
    # The difference allowed, for `rounding.same`.
    tolerance: float

    def fault(self, sample: Sample, thorough: bool) -> str | None:
        """Why batching changes answers, or None."""
        fixed = self.verdict.fixed_rows
        plain = first_row(self.verdict, sample.feed)
        answers = [(plain, sample.outputs)]
        if thorough:
            answers += self._lone_answers(self.run, fixed or 1, plain, _MODEST)
        for _, answer in answers:
            if fault := self.misshapen(answer, fixed or 1):
                return fault
        return None if fixed == 1 else self._compare(answers)

    def differs_from(self, exported: Execute, rows: int, sample: Sample) -> str | None:
        """Why the model does not answer as its export for a fixed number of rows does, or None."""
        answers = self._lone_answers(exported, rows, sample.feed, _MODEST)
        return self._compare(answers) if answers else NO_TRIAL_INPUT

    def _lone_answers(
        self, run: Execute, height: int, plain: Feed, styles: Sequence[tuple[float, int]]
    ) -> list[tuple[Feed, list[Array]]]:
        rng = np.random.default_rng(1)
        answers = []
        for style in styles:
            for row in self._variants(plain, style, rng):
                with contextlib.suppress(ExecutionError, TimeoutError):
                    answers.append((row, run(self._join([row], height))))
                    break
        return answers

    def _compare(self, answers: Sequence[tuple[Feed, list[Array]]]) -> str | None:
        known = [(row, self._row(answer, 0)) for row, answer in answers]
        step = (self.verdict.fixed_rows or len(known) + 1) - 1
        groups = [known[start : start + step] for start in range(0, len(known), step)]
        plain = known[0][0]
        neighbours = [*self._variants(plain, _EXTREME, np.random.default_rng(2)), plain]
        for group in [*groups, known[:1]] if len(groups[0]) > 1 else groups:
            if fault := self._together(group, neighbours):
                return fault
        return self._beside_not_finite(*known[0])

    def _beside_not_finite(self, row: Feed, expected: Sequence[Array]) -> str | None:
        """Run a known row with NaN on both sides of it, and then with infinity."""
        floats = [name for name in self.verdict.row_inputs if row[name].dtype.kind == "f"]
        # Failing is harmless, as the worker splits a failed batch. But it must not hide another input's leak.
        choices = [floats, *([name] for name in floats if len(floats) > 1)] if floats else []
        for label, values in _NOT_FINITE.items():
            for names in choices:
                neighbour = row | {n: np.resize(values, row[n].shape).astype(row[n].dtype) for n in names}
                with contextlib.suppress(ExecutionError, TimeoutError):
                    if fault := self._alternating(neighbour, row, expected, f"a row of {label}"):
                        return fault
                    break
        return None

    def _alternating(self, neighbour: Feed, row: Feed, expected: Sequence[Array], beside: str) -> str | None:
        height = self.verdict.fixed_rows or 3
        # A batch of two rows must run twice, to have the neighbour on each side.
        for first in (1, 0) if height == 2 else (1,):
            places = range(first, height, 2)
            answer = self.run(self._join([row if i in places else neighbour for i in range(height)], height))
            if fault := self._changed(answer, height, dict.fromkeys(places, expected), beside):
                return fault
        return None

    def _changed(
        self, answer: Sequence[Array], height: int, expected: Mapping[int, Sequence[Array]], beside: str
    ) -> str | None:
        """How a batch's answer differs from the lone answers that are `expected`, by place in the batch."""
        if fault := self.misshapen(answer, height):
            return fault
        for place, alone in expected.items():
            for name, want, got in zip(self.outputs, alone, self._row(answer, place), strict=True):
                if not same(want, got, self.tolerance):
                    return f"output {quoted(name)} changed when a trial row ran beside {beside}"
        return None

    def _together(self, known: Sequence[tuple[Feed, list[Array]]], neighbours: Sequence[Feed]) -> str | None:
        """Run known rows behind an extreme one, whose own result is too sensitive to rounding to compare."""
        height = self.verdict.fixed_rows or len(known) + 1
        failure = ""
        for neighbour in neighbours:
            try:
                answer = self.run(self._join([neighbour, *(row for row, _ in known)], height))
            except (ExecutionError, TimeoutError) as error:
                failure = str(error) or "it did not end"
                continue
            expected = {place: alone for place, (_, alone) in enumerate(known, 1)}
            return self._changed(answer, height, expected, "others")
        return f"a trial batch of {height} rows failed: {failure[:200]}"

    def misshapen(self, answer: Sequence[Array], height: int) -> str | None:
        for name, array in zip(self.outputs, answer, strict=True):
            if name in self.verdict.row_outputs and array.shape[self.verdict.axis(name) :][:1] != (height,):
                return f"output {quoted(name)} has shape {list(array.shape)} for {height} row(s)"
        return None

    def _row(self, answer: Sequence[Array], index: int) -> list[Array]:
        axes = self.verdict.axes(self.verdict.row_outputs)
        return [
            rows_of(array, axes[name], index, index + 1) if name in axes else array
            for name, array in zip(self.outputs, answer, strict=True)
        ]

    def _join(self, rows: Sequence[Feed], height: int) -> Feed:
        filled = [*rows, *[rows[-1]] * (height - len(rows))]
        axes = self.verdict.axes(self.verdict.row_inputs)
        return {
            name: np.concatenate([row[name] for row in filled], axes[name]) if name in axes else array
            for name, array in rows[0].items()
        }

    def _variants(self, plain: Feed, style: tuple[float, int], rng: np.random.Generator) -> list[Feed]:
        """Rows of one style, widest range first: a model may refuse integers beyond 0 and 1."""
        scale, limit = style
        integers = any(plain[name].dtype.kind in "iu" for name in self.verdict.row_inputs)
        return [
            plain | {name: _varied(plain[name], scale, top, rng) for name in self.verdict.row_inputs}
            for top in ((limit, 2) if integers and limit > 2 else (limit,))
        ]


def _varied(like: Array, scale: float, limit: int, rng: np.random.Generator) -> Array:
    if like.dtype.kind == "O":
        return np.asarray(rng.choice(_WORDS[:limit], like.shape), dtype=object)
    if like.dtype.kind in "biu":
        top = min(limit, 2) if like.dtype.kind == "b" else limit
        return rng.integers(0, top, like.shape).astype(like.dtype)
    return (rng.standard_normal(like.shape, np.float32) * scale).astype(like.dtype)
