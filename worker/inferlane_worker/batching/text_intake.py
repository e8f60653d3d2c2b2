"""Serves text. Each row of a request is a piece of its own, which waits with others of about its length."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from inferlane_schemas.arrays.tensors import Feed, unpack
from inferlane_schemas.errors import INVALID_INPUT, TOO_LARGE, InferenceError, quoted
from inferlane_schemas.wire import text as ports
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure, Signature, TensorSpec
from inferlane_schemas.wire.detection import Detect
from inferlane_schemas.wire.sizes import STRING
from inferlane_schemas.wire.worker import Answer, Job
from inferlane_worker.batching.batch import Piece, SplitPackage
from inferlane_worker.batching.broker_state import BrokerState
from inferlane_worker.batching.policy import ModelReplica, PackageLayout
from inferlane_worker.models.model import ExecutionError, Model
from inferlane_worker.models.padding.scheme import Padding
from inferlane_worker.models.rounding import same
from inferlane_worker.models.text.pooling import pooling_model
from inferlane_worker.models.text.tokens import Row, read_flag, rows_of
from inferlane_worker.models.text_recipe import IDS, MASK, POSITIONS, TYPES, TextRecipe
from inferlane_worker.replicas.replica import BatchClass

# The most tokens in a batch, padding included. Attention's memory grows with the square of the length.
_TOKEN_BUDGET = 4096
# Lengths share a batch if they differ by no more than this factor, or by so many tokens.
_GROWTH, _STEP = 1.125, 5
# An execution costs about as much as 20 tokens, which one length's few timings are too noisy to show. So a
# batch is not full below this many tokens, unless it has so many rows or takes so long.
_FULL_TOKENS, _FULL_ROWS, _FULL_S = 384, 16, 0.1
# Texts come in some 20 lengths, and so much waiting work fills their batches.
_CREDIT_S = 1.0
# A token's time is averaged over about so many batches.
_AVERAGED = 16


class TextReplica(ModelReplica):
    """A model's replica for text, beside that for its graph's own inputs. Each has its own batch classes."""

    def __init__(self, model: Model, recipe: TextRecipe) -> None:
        self.recipe = recipe
        # A moving average of the time for one token.
        self._token_s = 0.0
        super().__init__(pooling_model(model, recipe))
        self.mixed_credit_s = _CREDIT_S
        self.layout_for = lru_cache(maxsize=1024)(self._layout_for)
        fills = {port.name: recipe.pad_id if port.name == IDS else 0 for port in self.model.inputs}
        if self.batched and MASK in fills and not recipe.fixed_length and self._ignores_padding():
            self.padding = Padding(1, fills, {}, (), _GROWTH, _STEP)

    def _ignores_padding(self) -> bool:
        """Otherwise only equal lengths share a batch."""
        [row] = rows_of(self.recipe, self._trial_feed())
        try:
            plain, padded = (
                self.model.run(
                    {name: np.repeat(a[0], self.filled(1), 0) for name, a in self.arrays(row, n).items()}
                )
                for n in (len(row.ids), min(2 * len(row.ids), self.recipe.info.max_tokens))
            )
        except ExecutionError:
            return False
        return same(plain[0], padded[0], self.model.tolerance)

    def _trial_feed(self) -> Feed:
        if self.recipe.info.output == ports.SCORE:
            words = np.array(["a day"], object)
            return {ports.QUERY: words, ports.TEXT: words, ports.TRUNCATE: np.array(True)}
        last = self.recipe.vocabulary - 1
        return {
            ports.TOKEN_IDS: np.linspace(last // 8, last, min(5, self.recipe.info.max_tokens // 2), dtype=int)
        }

    def arrays(self, row: Row, length: int) -> Feed:
        """The inputs for one text, each [1,1,length]: one unit of one row."""
        count, first, arrays = len(row.ids), self.recipe.first_position, {}
        values: dict[str, object] = {
            IDS: row.ids,
            MASK: 1,
            TYPES: row.types or 0,
            POSITIONS: range(first, first + count),
        }
        for port in self.model.inputs:
            array = arrays[port.name] = np.zeros((1, 1, length), port.dtype)
            array[0, 0, :count] = values[port.name]
        if count < length:
            arrays[IDS][0, 0, count:] = self.recipe.pad_id
        return arrays

    def _layout_for(self, rows: int, length: int) -> PackageLayout:
        tensors = tuple(TensorSpec(port.name, port.dtype, (rows, length)) for port in self.model.inputs)
        return self.layout(tensors) if rows else replace(self.alone(tensors), empty=True)

    def _new_batch_class(self, key: Hashable, batched: bool) -> BatchClass:
        batch_class = super()._new_batch_class(key, batched)
        if isinstance(key, frozenset | tuple):
            batch_class.tokens = next(iter(key)).shape[-1]
            batch_class.most = max(1, _TOKEN_BUDGET // batch_class.tokens)
            self._resize(batch_class)
        return batch_class

    def observe(self, batch_class: BatchClass, rows: int, seconds: float, now: float) -> bool:
        if batch_class.tokens:
            token_s = seconds / (rows * batch_class.tokens)
            self._token_s += (token_s - self._token_s) / (_AVERAGED if self._token_s else 1)
            tokens = _FULL_TOKENS if self._token_s * _FULL_TOKENS < _FULL_S else _FULL_S / self._token_s
            batch_class.least = min(_FULL_ROWS, int(tokens / batch_class.tokens))
        return super().observe(batch_class, rows, seconds, now)

    def time_for(self, rows: list[Row], now: float) -> float:
        """The time to allow for all of a request's texts, or 0 if that is not known."""
        tokens = sum(self.recipe.fixed_length or len(row.ids) for row in rows)
        return self.time_to_allow(tokens * self._token_s, now)

    def stop_batching(self, reason: str) -> None:
        super().stop_batching(reason)
        self.layout_for.cache_clear()


def is_text(model: Model, tensors: Signature) -> bool:
    """Whether a request has text that is not for one of the graph's own inputs."""
    named = (
        spec.name for spec in tensors if spec.dtype == STRING or spec.name in (ports.TEXT, ports.TOKEN_IDS)
    )
    return any(all(port.name != name for port in model.inputs) for name in named)


def text_pieces(
    broker: BrokerState, replica: TextReplica, job: Job, parts: Parts, times: tuple[float, float, float]
) -> list[Piece]:
    """`times` are a piece's deadline, birth and arrival. Raises InferenceError."""
    where = f"model {quoted(replica.model.name)}"
    if isinstance(job.reduction, Detect):
        raise InferenceError(INVALID_INPUT, f"{where} takes text, and has nothing to detect")
    for spec, part in zip(job.tensors, parts, strict=True):
        # Each string follows four bytes of length.
        texts = 0 if spec.name == ports.TOKEN_IDS else math.prod(spec.shape)
        if texts > ports.MAX_TEXTS or len(part) // job.count - 4 * texts > ports.MAX_TEXT_BYTES:
            limits = f"{ports.MAX_TEXTS} texts and {ports.MAX_TEXT_BYTES >> 20} MiB"
            raise InferenceError(TOO_LARGE, f"{where} takes {limits} in a request; send fewer at a time")
    arrays = {
        s.name or ports.TEXT: unpack(s, job.count, part) for s, part in zip(job.tensors, parts, strict=True)
    }
    pieces = []
    for package in range(job.count):
        feed = {name: array[package, ...] for name, array in arrays.items()}
        try:
            rows = rows_of(replica.recipe, feed)
            unwanted = "" if read_flag(feed, ports.COUNT_TOKENS, False) else ports.TOKENS
        except InferenceError as error:
            # A job of tokens may hold several requests, and the others are not at fault.
            failure = Failure(error.code, f"{where} {error.message}")
            broker.add_answer(Answer(job.id, package, 1, (), failure, replica.model.version))
            continue
        split = SplitPackage(package, len(rows), replica.time_for(rows, times[2])) if rows[1:] else None
        for number, row in enumerate(rows or [Row([], [])]):
            length = replica.recipe.fixed_length or len(row.ids) or 2
            layout, own = replica.layout_for(min(1, len(rows)), length), replica.arrays(row, length)
            piece = Piece(
                broker, job.id, number if split else package, 1, layout, [*own.values()], job.priority, *times
            )
            piece.reduction, piece.result_bytes = job.reduction, job.result_bytes
            piece.split, piece.unwanted = split, unwanted
            pieces.append(piece)
    return pieces
