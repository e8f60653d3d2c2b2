"""Collects the answers that are due to the broker. A package that ran in parts is answered once, whole."""

import numpy as np

from inferlane_schemas.arrays.tensors import Array, dtype_name, pack
from inferlane_schemas.arrays.topk import top_tensors
from inferlane_schemas.errors import MODEL_FAILED, InferenceError, quoted
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import TRANSFORM, Failure, Signature, TensorSpec
from inferlane_schemas.wire.sizes import STRING
from inferlane_schemas.wire.worker import Answer
from inferlane_worker.batching.batch import Piece, SplitPackage
from inferlane_worker.images.unprepared import Unprepared
from inferlane_worker.models.model import Model

# Outputs this large go to the socket without a copy. No later run writes to them.
_LEND_BYTES = 256 << 10


class AnswerCollector:
    def __init__(self) -> None:
        self.answers: list[Answer] = []
        self.payload: Parts = []

    def refuse(self, job: int, first: int, count: int, failure: Failure) -> None:
        self.answers.append(Answer(job, first, count, error=failure))

    def fail(self, piece: Piece, failure: Failure) -> None:
        if not (split := piece.split):
            self.refuse(piece.job, piece.first, piece.count, failure)
        else:
            self._end_early(split, Answer(piece.job, split.first, 1, error=failure))

    def give_back(self, piece: Piece, result_bytes: int = 0) -> None:
        if not (split := piece.split):
            self.answers.append(
                Answer(piece.job, piece.first, piece.count, returned=True, result_bytes=result_bytes)
            )
        else:
            self._end_early(split, Answer(piece.job, split.first, 1, returned=True))

    def _end_early(self, split: SplitPackage, answer: Answer) -> None:
        if not split.failed:
            split.failed, split.ending = True, answer
        self.count_running(split, 0)

    def count_running(self, split: SplitPackage, chunks: int) -> None:
        split.running += chunks
        if split.ending and not split.running:
            self.answers.append(split.ending)
            split.ending = None

    def add_packed(self, model: Model, piece: Piece, tensors: Signature, parts: Parts) -> None:
        self.answers.append(Answer(piece.job, piece.first, 1, tensors, None, model.version))
        self.payload += parts

    def succeed(self, model: Model, piece: Piece, outputs: list[Array]) -> None:
        """`outputs` are the model's, and then the transforms of the piece's images."""
        if not (split := piece.split):
            self._answer(model, piece, piece.first, piece.count, outputs)
            return
        split.chunks[piece.first] = outputs
        split.rows_left -= piece.count
        if split.rows_left or split.failed:
            return
        chunks = [split.chunks[row] for row in sorted(split.chunks)]
        rowless = [i for i, port in enumerate(model.outputs) if port.name not in model.verdict.row_outputs]
        try:
            joined = [
                chunks[0][i][:1]
                if i in rowless
                else np.concatenate([chunk[i][:, 0] for chunk in chunks])[np.newaxis]
                for i in range(len(outputs))
            ]
        except ValueError:
            message = "its outputs for the parts of this request differ in shape"
            self.fail(
                piece, Failure(MODEL_FAILED, f'model {quoted(model.name)}: {message}; set batching = "off"')
            )
        else:
            self._answer(model, piece, split.first, 1, joined)

    def _answer(self, model: Model, piece: Piece, first: int, count: int, outputs: list[Array]) -> None:
        if count > 1 and (piece.top or any(output.dtype == object for output in outputs)):
            # Strings and ties vary in size, so each package needs parts of its own.
            for index in range(count):
                self._answer(
                    model, piece, first + index, 1, [output[index : index + 1] for output in outputs]
                )
            return
        named = {port.name: output for port, output in zip(model.outputs, outputs, strict=False)}
        if piece.top:
            try:
                ranked = top_tensors({name: output[0, ...] for name, output in named.items()}, piece.top)
            except InferenceError as error:
                self.refuse(piece.job, first, count, Failure(error.code, error.message))
                return
            named = {name: array[np.newaxis] for name, array in ranked.items()}
        specs = [self._add(name, output, "") for name, output in named.items()]
        if transforms := outputs[len(model.outputs) :]:
            inputs = zip(piece.layout.tensors, piece.arrays, strict=True)
            names = [spec.name for spec, source in inputs if isinstance(source, Unprepared)]
            specs += (
                self._add(name, array, TRANSFORM) for name, array in zip(names, transforms, strict=True)
            )
        self.answers.append(Answer(piece.job, first, count, tuple(specs), None, model.version))

    def _add(self, name: str, packages: Array, role: str) -> TensorSpec:
        if packages.nbytes >= _LEND_BYTES and packages.flags.c_contiguous and dtype_name(packages) != STRING:
            self.payload.append(packages.reshape(-1).view(np.uint8).data)
            return TensorSpec(name, dtype_name(packages), packages.shape[1:], None, role)
        spec, data = pack(name, packages)
        self.payload.append(data)
        return TensorSpec(name, spec.dtype, spec.shape[1:], None, role)
