"""A model's batching rules: which requests may share a batch, and how many rows make a batch full."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from msgspec import structs

from inferlane_schemas.arrays.tensors import Feed
from inferlane_schemas.errors import INVALID_INPUT, InferenceError, quoted
from inferlane_schemas.wire.common import Signature, TensorSpec
from inferlane_schemas.wire.model_info import ModelInfo, Port, TextInfo
from inferlane_schemas.wire.worker import Credit
from inferlane_worker.images.preparer import ImagePreparer, check_images, preload_libraries
from inferlane_worker.images.recipe import preparations, recipes_for, refusal
from inferlane_worker.models.description import sendable_labels, sendable_metadata
from inferlane_worker.models.detections import Decoding
from inferlane_worker.models.model import Model
from inferlane_worker.models.padding.resolve import padding_for
from inferlane_worker.models.rows import with_size
from inferlane_worker.models.signature import check_signature
from inferlane_worker.models.state.fitting import slot_tensors
from inferlane_worker.replicas.cost import CostModel
from inferlane_worker.replicas.replica import BatchClass, Replica
from inferlane_worker.replicas.steady_size import SteadySize, default_sizes

_DEFAULT_MAX_BATCH = 256
# With `max_wait_ms` but no `max_batch` configured, a batch is not full below this.
_WAITED_FOR_ROWS = 32
# Sizes above the full one do not run, so their timings go stale. They are retried after so many full batches.
_RETRY_LARGER_EVERY = 32
_CANARY_MAX_BYTES = 16 << 20
# An estimate for many batches is given this margin, and is believed for so long after the last execution.
_SAFETY, _TRUSTED_S = 1.2, 5.0


@dataclass(frozen=True, slots=True)
class PackageLayout:
    """How packages of one signature are batched."""

    # The request's tensors, and then the model's slots.
    tensors: Signature
    batch_class: BatchClass
    rows: int = 1
    # The length of the padded axis, and the most that it may be padded to.
    length: int = 0
    bucket: int = 0
    # No rows, which many models cannot take. Filler runs instead, to give the outputs their shapes.
    empty: bool = False
    # A job may have to be cut: it has inputs without rows, or packages with more rows than a batch.
    is_cut: bool = False


class ModelReplica(Replica):
    """The replica of a model. Building it checks the `images` and `padding` tables, and raises SetupError."""

    model: Model

    def __init__(self, model: Model, members: Sequence["ModelReplica"] = ()) -> None:
        config, verdict = model.config, model.verdict
        super().__init__(model, config.run_timeout_s, verdict.batched, verdict.reason)
        self.members = tuple(each.model.name for each in members)
        self.recipes = recipes_for(model.inputs, model.recipes, config.images)
        combined = {name: self.recipes[name].config for name in config.images if name in self.recipes}
        check_images(model.name, model.inputs, config.images | combined)
        if model.recipes:
            preload_libraries()
        self.padding = padding_for(model)
        self.row_axes = verdict.axes(verdict.row_inputs)
        self.sizes = [verdict.fixed_rows] if verdict.fixed_rows else sorted(set(config.batch_sizes or ()))
        is_steady = model.replans and self.batched and not self.sizes
        self.steady: SteadySize | None = (
            SteadySize([each.steady for each in members if each.steady]) if is_steady else None
        )
        if self.steady:
            self.sizes = default_sizes(config.max_batch)
        self.max_rows = self.sizes[-1] if self.sizes else config.max_batch or _DEFAULT_MAX_BATCH
        # The most real rows in a batch. A model exported for more than `max_batch` gets filler for the rest.
        self.max_rows = min(self.max_rows, config.max_batch or self.max_rows)
        self.max_wait_s = None if config.max_wait_ms is None else config.max_wait_ms / 1000
        # A feed that has worked, for telling a bad request from a broken device.
        self.canary: Feed | None = model.samples[0] if model.samples else None
        self.layout = lru_cache(maxsize=512)(self._layout)
        self.image_preparer = lru_cache(maxsize=256)(self._image_preparer)
        self.decoding = lru_cache(maxsize=64)(partial(Decoding, model))
        self._batch_class = lru_cache(maxsize=256)(self._new_batch_class)
        self._resize(self.recent)
        self.takes_tokens = model.text is not None
        # The replica that takes this model's text, if it takes any.
        self.for_text: ModelReplica | None = None

    def credit(self) -> Credit:
        text = self.for_text
        return text.credit() if text and text.measured > self.measured else super().credit()

    def _layout(self, tensors: Signature, held: Signature | None = None) -> PackageLayout:
        """`held` describes the stream's state, if it has any yet. Raises InferenceError."""
        tensors = sent = check_signature(self.model, tensors)
        if self.model.slots:
            tensors += slot_tensors(self.model, tensors, held)
        axes = self.row_axes
        with_rows = [spec for spec in tensors if spec.name in axes]
        if not self.batched or len(with_rows) != len(axes):
            return self.alone(tensors)
        if any(len(spec.shape) <= axes[spec.name] for spec in with_rows):
            return self.alone(tensors)
        counts = {spec.shape[axes[spec.name]] for spec in with_rows}
        # A cache is empty at each stream's first step, and the trials have covered that.
        is_hollow = any(0 in with_size(s.shape, axes[s.name], 1) for s in sent if s.name in axes)
        if len(counts) != 1 or is_hollow:
            return self.alone(tensors)
        if 0 in counts:
            return replace(self.alone(tensors), empty=True)
        length = self._length(with_rows)
        bucket = self.padding.bucket(length) if self.padding else 0
        key = frozenset(self._without_rows(spec, bucket) if spec in with_rows else spec for spec in tensors)
        rows = counts.pop()
        is_cut = len(tensors) > len(with_rows) or rows > self.max_rows
        return PackageLayout(tensors, self._batch_class(key, True), rows, length, bucket, is_cut=is_cut)

    def alone(self, tensors: Signature) -> PackageLayout:
        """The layout for packages that are executed one at a time."""
        return PackageLayout(tensors, self._batch_class(tensors, False))

    def _port_for(self, spec: TensorSpec) -> Port | None:
        ports = [p for p in self.model.inputs if (p.name == spec.name if spec.name else not p.optional)]
        return ports[0] if len(ports) == 1 else None

    def for_empty_list(self, spec: TensorSpec) -> TensorSpec:
        """A function's `[]`, such as no crops, has no item to give it a type. So it has no rows."""
        if not ((port := self._port_for(spec)) and port.shape):
            return spec
        shape = tuple(size if isinstance(size, int) else 1 for size in port.shape)
        shape = next((each[port.name].shape for each in self.model.samples if port.name in each), shape)
        return TensorSpec(spec.name, port.dtype, with_size(shape, self.row_axes.get(port.name, 0), 0))

    def _image_preparer(self, spec: TensorSpec) -> ImagePreparer | None:
        """None if the name is not that of one input, which the signature check will then explain."""
        if not (port := self._port_for(spec)):
            return None
        name = port.name
        recipe = self.recipes[name]
        if recipe.fault:
            where = f"model {quoted(self.model.name)} input {quoted(name)}"
            raise InferenceError(INVALID_INPUT, f"{where} takes no frames: {refusal(name, recipe)}")
        return ImagePreparer(port, recipe.config, spec, recipe.rule)

    def _length(self, with_rows: list[TensorSpec]) -> int:
        if not (padding := self.padding):
            return 0
        lengths = {
            spec.name: spec.shape[padding.axis :][:1] for spec in with_rows if spec.name in padding.values
        }
        if len(set(lengths.values())) != 1 or () in lengths.values():
            got = ", ".join(f"{quoted(name)} {size[0] if size else 'none'}" for name, size in lengths.items())
            raise InferenceError(
                INVALID_INPUT,
                f"model {quoted(self.model.name)}: expected one length on axis {padding.axis} of the padded "
                f"inputs, got {got}",
            )
        return next(iter(lengths.values()))[0]

    def _without_rows(self, spec: TensorSpec, bucket: int) -> TensorSpec:
        shape = list(spec.shape)
        if self.padding and spec.name in self.padding.values:
            shape[self.padding.axis] = bucket
        del shape[self.row_axes[spec.name]]
        return TensorSpec(spec.name, spec.dtype, tuple(shape))

    def _new_batch_class(self, key: Hashable, batched: bool) -> BatchClass:
        """`key` is only for the cache around this method."""
        batch_class = BatchClass(batched, CostModel())
        self._resize(batch_class)
        return batch_class

    def _resize(self, batch_class: BatchClass) -> None:
        if not batch_class.batched:
            return
        most = self.max_rows if self.sizes else int(min(self.max_rows, batch_class.most))
        if (self.sizes and not self.steady) or (self.max_wait_s is not None and self.model.config.max_batch):
            batch_class.full = most
        else:
            # Under overload, each per cent of efficiency is a per cent more answers.
            preferred = batch_class.cost.preferred(most, 1.02 if self.overloaded else 1.05)
            waited_for = int(min(_WAITED_FOR_ROWS, batch_class.most)) if self.max_wait_s else 1
            batch_class.full = max(preferred, waited_for, min(most, batch_class.least))
            if self.steady:
                batch_class.full = self.filled(min(most, batch_class.full))

    def observe(self, batch_class: BatchClass, rows: int, seconds: float, now: float) -> bool:
        if self.steady:
            own_s = self.steady.observe(batch_class, rows, seconds)
            self.measured, self.change_s = now, self.steady.change_s
            if own_s is None:
                return False
            seconds = own_s
        elif batch_class.batched and batch_class.full <= rows < self.max_rows:
            batch_class.full_executions += 1
            if batch_class.full_executions % _RETRY_LARGER_EVERY == 0:
                batch_class.cost.forget_above(rows)
                self._resize(batch_class)
        if changed := super().observe(batch_class, rows, seconds, now):
            self._resize(batch_class)
        return changed

    def time_to_allow(self, seconds: float, now: float) -> float:
        """For work of many batches that should take so long: with a margin, or 0 if the timings are old."""
        return seconds * _SAFETY if now - self.measured < _TRUSTED_S else 0.0

    def keep_canary(self, feed: Feed) -> None:
        if sum(array.nbytes for array in feed.values()) <= _CANARY_MAX_BYTES:
            self.canary = {name: array.copy() for name, array in feed.items()}

    def stop_at(self, size: int) -> None:
        """Use none of the default sizes above this one."""
        self.sizes, self.max_rows = [each for each in self.sizes if each <= size], size
        self.layout.cache_clear()
        self._resize(self.recent)

    def stop_batching(self, reason: str) -> None:
        self.batched, self.reason = False, reason
        self.layout.cache_clear()

    def size_for(self, waiting: int) -> int:
        """The configured size to run when `waiting` rows are all there is."""
        upper = next((size for size in self.sizes if size >= waiting), self.sizes[-1])
        lower = next((size for size in reversed(self.sizes) if size <= waiting), self.sizes[0])
        match self.model.config.batch_strategy:
            case "upper":
                return upper
            case "lower":
                return lower
        return upper if upper - waiting <= waiting - lower else lower

    def info(self) -> ModelInfo:
        model = self.model
        labels, labels_note = sendable_labels(model.labels)
        metadata, metadata_note = sendable_metadata(model.metadata)
        ports = (*model.inputs, *model.outputs) if self.batched else ()
        other_axes = {port.name: axis for port in ports if (axis := model.verdict.axis(port.name))}
        with_rows = [port.name for port in ports[: len(model.inputs)] if port.name in self.row_axes]
        row_input = min(with_rows, key=other_axes.__contains__, default=None)
        return structs.replace(
            super().info(),
            max_batch=self.max_rows if self.batched else 1,
            row_input=row_input,
            row_axis=other_axes.get(row_input or "", 0),
            other_row_axes=tuple(other_axes.items()),
            stateful=bool(model.slots),
            labels=labels,
            text=TextInfo(refusal=model.text)
            if isinstance(model.text, str)
            else model.text and model.text.info,
            detector=model.detect.kind or "",
            metadata=metadata,
            accuracy=(model.accuracy,) if model.accuracy else (),
            preparations=preparations(model.inputs, self.recipes),
            notes=tuple(filter(None, (*model.fallbacks, *model.notes, labels_note, metadata_note))),
        )
