"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace
from typer import Argument, BadParameter, Option

Table = TypeVar("Table", bound=Struct)

Sources = Annotated[
    list[Path],
    Argument(
        metavar="MODEL.onnx... | FOLDER... | CONFIG.toml",
        help="Model files, folders, hf://OWNER/NAME or Triton repositories, or one configuration file.",
    ),
]
ConfigFile = Annotated[Path | None, Argument(metavar="[CONFIG.toml]")]
ModelName = Annotated[
    str | None, Option("--model", metavar="NAME", help="Which one, if the configuration has several.")
]
Bind = Annotated[
    str | None, Option(metavar="EP", help="Where clients connect. Default: tcp://127.0.0.1:5570.")
]
Metrics = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="Where /metrics, /healthz and /readyz are. Default: 127.0.0.1:9570."),
]
Insecure = Annotated[bool, Option("--insecure", help="Listen beyond loopback without keys.")]
Connect = Annotated[
    list[str] | None,
    Option(
        metavar="EP", help="A broker's endpoint for clients; may be repeated. Default: tcp://127.0.0.1:5570."
    ),
]
Key = Annotated[
    Path | None, Option("--secret-key", metavar="FILE", help="Your secret key, from `inferlane keygen`.")
]
BrokerKey = Annotated[Path | None, Option(metavar="FILE", help="The broker's public key.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object a line.")]
LogJson = Annotated[bool, Option("--log-json", help="Log one JSON object a line.")]
Top = Annotated[
    int | None, Option(min=1, metavar="K", help="Show each row's K highest scores, and all that tie.")
]
Detections = Annotated[
    bool, Option("--detect", help="Show a detector's boxes, with class names, scores and track ids.")
]
Labels = Annotated[
    Path | None,
    Option(metavar="FILE", help="Class names, in place of the model's: text, CSV or JSON."),
]
Format = Annotated[
    Literal["npz", "npy", "raw"], Option("--format", help="The kind of file that --output writes.")
]
DEVICE_HELP = "cpu, cpu:0-3, cuda:0, tensorrt:0, openvino:CPU or a provider's name; a|b falls back."
Device = Annotated[str | None, Option(metavar="D", help=DEVICE_HELP)]
Precision = Annotated[
    Literal["bf16", "fp16"] | None,
    Option(help="Compute at a lower precision, on OpenVINO, CUDA or TensorRT.", case_sensitive=False),
]


def number(metavar: str, low: float, high: float | None, help: str) -> Any:
    """A flag for a float from `low` to `high`. It refuses NaN, which passes every range check."""

    def refuse_nan(value: float | None) -> float | None:
        if value != value:
            raise BadParameter("nan is not a number")
        return value

    return Option(min=low, max=high, callback=refuse_nan, metavar=metavar, help=help)


def with_flags(table: Table, **flags: str | Path | None) -> Table:
    """A table of the configuration, with the flags that were given in place of its own values."""
    return replace(table, **{name: value for name, value in flags.items() if value})
