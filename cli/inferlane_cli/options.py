"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Sources = Annotated[
    list[Path],
    Argument(
        metavar="MODEL.onnx... | FOLDER... | CONFIG.toml",
        help="Model files, model folders or Triton repositories, or one configuration file.",
    ),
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
Labels = Annotated[
    Path | None,
    Option(metavar="FILE", help="Class names for --top, in place of the model's: text, CSV or JSON."),
]
Output = Annotated[Path | None, Option(metavar="DIR", help="Write each result's outputs to a file here.")]
DEVICE_HELP = "cpu, cpu:0-3, cuda:0, tensorrt:0, openvino:CPU or a provider's name; a|b falls back."
