"""What a worker tells brokers and clients about a model that it serves."""

from msgspec import Struct


class Port(Struct, frozen=True, gc=False):
    """An input or output as a model declares it. Free axes are names; a shape of None has any rank."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None
    optional: bool = False
    # A pipeline's output that is a list, with a tensor of this type for each member of a fan-out.
    listed: bool = False


class Preparation(Struct, frozen=True, omit_defaults=True, gc=False):
    """How frames become one input, in words for people."""

    input: str
    # The `images` table or the published file that the steps come from.
    origin: str
    steps: str = ""
    # Why the input takes only tensors, if it does.
    refusal: str = ""


class TextInfo(Struct, frozen=True, omit_defaults=True, gc=False):
    """How a model that takes tokens takes text too. `text.py` has the ports for that."""

    # "embedding", or "score" for a cross-encoder.
    output: str = ""
    dimensions: int = 0
    max_tokens: int = 0
    pooling: str = ""
    normalize: bool = False
    prompts: tuple[str, ...] = ()
    # Why it takes only tokens, if it does. The other fields then mean nothing.
    refusal: str = ""


class Accuracy(Struct, frozen=True, omit_defaults=True, gc=False):
    """How far one device's outputs were from the CPU provider's, on trial inputs."""

    device: str
    # "bf16" or "fp16", if one was asked for.
    precision: str = ""
    # None if the comparison is turned off.
    error: float | None = None
    # None if only float rounding is allowed.
    max_error: float | None = None


class ModelInfo(Struct, frozen=True, omit_defaults=True, gc=False):
    """A model, function or pipeline. Axis `row_axis` of `row_input` counts a package's rows."""

    name: str
    version: str
    provider: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    batched: bool
    batching_reason: str
    max_batch: int
    row_input: str | None
    # The names of its classes, if the model or its folder gives them. An unnamed class has "".
    # Labels and metadata are left out where they are too large for a header, and `notes` then says so.
    labels: tuple[str, ...] = ()
    # The keys and values of the ONNX file's own metadata.
    metadata: tuple[tuple[str, str], ...] = ()
    # The number of its folder, for a model from a Triton repository.
    repository_version: int | None = None
    # One for each input that can be an image.
    preparations: tuple[Preparation, ...] = ()
    # What the model's files hold that is not used or not sent, and why.
    notes: tuple[str, ...] = ()
    # It carries state from each request of a stream to the next. `inputs` and `outputs` leave that out.
    stateful: bool = False
    # For a pipeline: each node that has state, as its path and then the model or function that it runs.
    state_nodes: tuple[str, ...] = ()
    # For a pipeline: it has windows, so a result depends on the stream's other requests.
    windowed: bool = False
    # Not 0 only if no input has its rows on the first axis.
    row_axis: int = 0
    # The name and row axis of each input and output that has its rows on another axis than the first.
    other_row_axes: tuple[tuple[str, int], ...] = ()
    # Its kind of detector, if that is known. A pipeline has that of the node that gives its classes.
    detector: str = ""
    text: TextInfo | None = None
    # One for each device that serves it, apart from the CPU provider.
    accuracy: tuple[Accuracy, ...] = ()
