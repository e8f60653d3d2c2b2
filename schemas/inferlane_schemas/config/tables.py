"""The tables of the configuration file: their keys and defaults. docs/configuration.md describes each."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from inferlane_schemas.config.port_types import declared_port
from inferlane_schemas.config.sinks import SinkConfig
from inferlane_schemas.errors import quoted
from inferlane_schemas.wire.common import Limits
from inferlane_schemas.wire.detection import Detect

CLIENT_ENDPOINT = "tcp://127.0.0.1:5570"
WORKER_ENDPOINT = "tcp://127.0.0.1:5571"
# For a model that computes at a lower precision than float32.
DEFAULT_MAX_ERROR = 0.02

Positive = Annotated[int, Meta(ge=1, le=2**31)]
Sizes = Annotated[list[Positive], Meta(min_length=1)]
Seconds = Annotated[float, Meta(gt=0, le=1e7)]
Workers = Annotated[int, Meta(ge=1, le=1024)]
Resize = Literal["stretch", "letterbox", "center_crop"]
Interpolation = Literal["linear", "area", "cubic", "lanczos", "nearest"]
Pooling = Literal["mean", "cls", "max", "last", "none"]
Precision = Literal["bf16", "fp16"]
DetectorType = Literal["yolo-generic", "yolox", "yolonas", "dfine", "rfdetr", "detr", "ssd"]


class Section(Struct, forbid_unknown_fields=True, kw_only=True):
    """A table of the file."""


class ImageConfig(Section):
    """How a frame becomes one input. A key left unset comes from the model's files, or has its default."""

    resize: Literal["auto", Resize] = "auto"
    interpolation: Literal["auto", Interpolation] = "auto"
    # Resize as Pillow does: the filter widens as the image shrinks, so that every pixel counts.
    antialias: bool | None = None
    color: Literal["rgb", "bgr", "gray"] | None = None
    layout: Literal["nchw", "nhwc"] | None = None
    width: Positive | None = None
    height: Positive | None = None
    # Axes that neither the model nor this table fixes are rounded to a multiple of this.
    multiple_of: Positive | None = None
    mean: float | list[float] | None = None
    std: float | list[float] | None = None
    # The grey level of a letterbox's bars.
    fill: Annotated[int, Meta(ge=0, le=255)] | None = None
    # The fraction of the largest centred box's width and height that a center_crop keeps.
    crop_fraction: Annotated[float, Meta(gt=0, le=1)] | None = None


class PaddingConfig(Section):
    """Lets requests of different lengths share a batch."""

    axis: Positive = 1
    value: int | float | dict[str, int | float] = 0
    inputs: list[str] | None = None
    trim: list[str] | dict[str, Positive] | None = None
    buckets: Sizes | None = None


class TextConfig(Section):
    """How strings become embeddings. A key left unset comes from the model's folder."""

    pooling: Pooling | None = None
    normalize: bool | None = None
    max_tokens: Annotated[int, Meta(ge=4, le=1 << 20)] | None = None
    # Cut a text that is too long, unless its request says not to.
    truncate: bool = False


class JoinConfig(Section):
    """Lets different producers send different inputs, matched by key."""

    timeout_s: Annotated[float, Meta(gt=0, le=600)] | Literal["none"] = 10.0
    max_groups: Annotated[int, Meta(ge=1, le=1024)] = 1024
    incomplete: Literal["drop", "deliver"] = "drop"


class ModelConfig(Section):
    path: Path
    # An entry that is a list names devices to try in turn.
    devices: list[str | Annotated[list[str], Meta(min_length=1)]] = []
    provider_options: dict[str, dict[str, str | int | bool]] = {}
    # Workers of its own on each device. Left out, the model shares the device's workers with other models.
    workers: Workers | None = None
    threads: Annotated[int, Meta(ge=1, le=4096)] | None = None
    batching: Literal["auto", "on", "off"] = "auto"
    max_batch: Positive | None = None
    batch_sizes: Sizes | None = None
    batch_strategy: Literal["nearest", "upper", "lower"] = "nearest"
    max_wait_ms: Annotated[float, Meta(ge=0, le=600_000)] | None = None
    free_batch_axis: bool = False
    check_inputs: bool = True
    image_sizes: Annotated[list[tuple[Positive, Positive]], Meta(min_length=1)] | None = None
    padding: PaddingConfig | None = None
    images: dict[str, ImageConfig] = {}
    join: JoinConfig | None = None
    run_timeout_s: Seconds = 60.0
    # Each input that holds state, and the output that feeds it at the stream's next request.
    state: dict[str, str] = {}
    # How many of the stream's last values, on an input's last axis, go in front of each request.
    context: dict[str, Positive] = {}
    # Inputs that callers leave out. A value is a number, a flag or a text, or nested lists of those.
    constants: dict[str, bool | int | float | str | list[Any]] = {}
    # The axis on which an input or output has its rows, where the graph does not show it.
    row_axis: dict[str, Annotated[int, Meta(ge=0, le=31)]] = {}
    # A file of class names, in place of the model's own.
    labels: Path | None = None
    detect: bool | Detect = False
    text: TextConfig | None = None
    # Left out, the model computes at the precision of its file.
    precision: Precision | None = None
    # How far the device's outputs may be from the CPU provider's, on trial inputs.
    max_error: Annotated[float, Meta(ge=0, le=1)] | None = None
    check_outputs: bool = True

    def __post_init__(self) -> None:
        if self.join and (self.state or self.context):
            raise ValueError("state belongs to one stream, and a join has several; remove one or the other")
        if self.batch_sizes and self.max_batch and max(self.batch_sizes) > self.max_batch:
            raise ValueError(
                f"batch_sizes goes up to {max(self.batch_sizes)} but max_batch is {self.max_batch}"
            )
        if self.batching == "off" and (self.batch_sizes or self.padding):
            raise ValueError('batching = "off" runs each package as it is; remove batch_sizes and padding')


class WindowConfig(Section):
    """Stacks a stream's requests: `size` of them, those within `duration_s`, or those of one segment."""

    size: Annotated[int, Meta(ge=1, le=65_536)] | None = None
    stride: Positive | None = None
    padding: bool = False
    duration_s: Annotated[float, Meta(ge=1e-6, le=1e9)] | None = None
    segment: bool = False
    timeout_ms: Annotated[float, Meta(gt=0, le=600_000)] | None = None
    axis: Annotated[int, Meta(ge=0, le=31)] | None = None
    drop_remainder: bool = False

    def __post_init__(self) -> None:
        if sum(map(bool, (self.size, self.duration_s, self.segment))) != 1:
            raise ValueError("a window needs exactly one of size, duration_s and segment = true")
        if (self.stride or self.padding) and not self.size:
            raise ValueError("stride and padding go with size")


FUNCTION_FLAGS = ("fan_out", "gather", "catch", "state", "request", "frames")


class NodeConfig(Section):
    model: str | None = None
    pipeline: str | None = None
    function: str | None = None
    # By name or, as a list, by position. Left out, they are the pipeline's own inputs in order.
    inputs: dict[str, str] | list[str] | None = None
    scatter: Literal["even", "key"] = "even"
    outputs: list[str] = []
    # By the name of a function's parameter or output.
    input_types: dict[str, str] = {}
    output_types: dict[str, str] = {}
    options: dict[str, Any] = {}
    calls: list[str] = []
    fan_out: bool = False
    gather: bool = False
    catch: bool = False
    state: bool = False
    request: bool = False
    frames: bool = False
    detect: bool | Detect = False
    devices: list[str] = []
    workers: Workers | None = None
    run_timeout_s: Seconds = 60.0

    def __post_init__(self) -> None:
        if sum(kind is not None for kind in (self.model, self.pipeline, self.function)) != 1:
            raise ValueError("a node needs exactly one of model, pipeline and function")
        if self.detect and self.model is None:
            raise ValueError("detect is for model nodes only")
        if self.function is None:
            for key in (
                "outputs",
                "input_types",
                "output_types",
                "options",
                "calls",
                *FUNCTION_FLAGS,
                "devices",
                "workers",
            ):
                if getattr(self, key):
                    raise ValueError(f"{key} is for function nodes only")
        elif not re.fullmatch(r"\w+(\.\w+)*(?<!\.py):\w+", self.function):
            raise ValueError('write function as "module:name", without .py')
        elif not self.outputs:
            raise ValueError("a function node must list its outputs")
        elif self.state and self.fan_out:
            raise ValueError("a function with state returns one dict; fan out in a node after it")
        elif self.state and "state" in self.outputs:
            raise ValueError('with state = true, "state" is kept for the next request; rename that output')
        for name in self.output_types.keys() - self.outputs:
            raise ValueError(f"output_types has {quoted(name)}, which is not among its outputs")
        for name, text in (*self.input_types.items(), *self.output_types.items()):
            declared_port(name, text)


class PipelineConfig(Section):
    inputs: Annotated[list[str], Meta(min_length=1)]
    outputs: Annotated[dict[str, str], Meta(min_length=1)]
    nodes: dict[str, NodeConfig]
    windows: dict[str, WindowConfig] = {}
    join: JoinConfig | None = None
    # Where its functions' modules are looked for first. Reading a file sets it to the file's folder.
    folder: Path | None = None


class BrokerConfig(Section):
    bind: str = CLIENT_ENDPOINT
    worker_bind: str | None = None
    metrics: str = "127.0.0.1:9570"
    max_request_mb: Positive = 512
    max_queue_requests: Positive = 262_144
    max_queue_mb: Positive = 1024
    max_state_mb: Positive = 64
    max_streams: Positive = 16_384
    max_metric_streams: Annotated[int, Meta(ge=0)] = 256
    replay_results: Positive = 65_536
    replay_mb: Positive = 32
    unavailable_after_s: Seconds = 10.0
    worker_timeout_s: Seconds = 2.5
    client_timeout_s: Seconds = 10.0
    drain_timeout_s: Seconds = 25.0

    @property
    def max_queue_bytes(self) -> int:
        return self.max_queue_mb << 20

    def limits(self) -> Limits:
        return Limits(request_bytes=min(self.max_request_mb, self.max_queue_mb) << 20)


class GatewayConfig(Section):
    http: str | None = None
    grpc: str | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    token_file: Path | None = None
    max_request_mb: Positive = 64
    max_pending_mb: Positive = 512

    frigate: str | None = None
    frigate_model: str | None = None
    frigate_types: dict[str, DetectorType] = field(default_factory=dict)
    frigate_uploads: Path | None = None
    frigate_max_upload_mb: Positive = 256

    imagezmq: str | None = None
    imagezmq_publishers: list[str] = field(default_factory=list)
    imagezmq_model: str | None = None
    imagezmq_color: Literal["bgr", "rgb"] = "bgr"

    @property
    def wanted(self) -> bool:
        return any((self.http, self.grpc, self.frigate, self.imagezmq, self.imagezmq_publishers))


class SourceConfig(Section):
    """A camera or a video file, whose frames go to a model or a pipeline as a named stream."""

    url: Annotated[str, Meta(min_length=1)]
    model: Annotated[str, Meta(min_length=1)]
    fps: Annotated[float, Meta(ge=0.001, le=1000)] | None = None
    top: Annotated[int, Meta(ge=1, le=65_536)] | None = None
    detect: bool | Detect = False
    deadline_ms: Annotated[float, Meta(gt=0, le=1e10)] | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0
    # Where a relative path starts. Reading a file sets it to the file's folder.
    folder: Path | None = None

    def __post_init__(self) -> None:
        if self.top and self.detect:
            raise ValueError("top is for classifiers, and detect for detectors; remove one")


class SecurityConfig(Section):
    """The broker's secret key, and the public keys (files, or folders of them) that may connect."""

    key: Path
    clients: list[Path] = []
    workers: list[Path] = []


class Config(Section):
    models: dict[str, ModelConfig] = {}
    pipelines: dict[str, PipelineConfig] = {}
    sources: dict[str, SourceConfig] = {}
    sinks: dict[str, SinkConfig] = {}
    broker: BrokerConfig = field(default_factory=BrokerConfig)
    gateway: GatewayConfig = field(default_factory=GatewayConfig)
    security: SecurityConfig | None = None

    def set_precision(self, precision: Precision | None) -> None:
        """For every model, if one is given."""
        for model in self.models.values():
            model.precision = precision or model.precision
