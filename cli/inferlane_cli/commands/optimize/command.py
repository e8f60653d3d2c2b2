"""The flags of `inferlane optimize`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from inferlane_cli import options as o


def optimize(
    source: Annotated[Path, Argument(metavar="MODEL.onnx | CONFIG.toml", help="The model to start from.")],
    samples: Annotated[
        list[str], Option(metavar="PATH", help="Real inputs: files, a folder or a glob. May be repeated.")
    ],
    max_error: Annotated[
        float | None, o.number("SHARE", 0, None, "Each output's relative error. Default: 0.02.")
    ] = None,
    min_agreement: Annotated[
        float | None,
        o.number(
            "SHARE", 0, 1, "For a classifier: judge its scores by how often the top class stays the same."
        ),
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="A new file. Default: MODEL.optimized.onnx.")
    ] = None,
    device: Annotated[
        str | None,
        Option(metavar="D", help="Where to try bf16 and fp16. Default: the model's own, or openvino:CPU."),
    ] = None,
    name: o.ModelName = None,
    json: o.Json = False,
) -> None:
    """Try quantisation, graph optimisers and lower precisions, and give the fastest close match."""
    from inferlane_cli.commands.optimize.judging import Tolerance
    from inferlane_cli.commands.optimize.report import run_optimize

    found = run_optimize(source, name, samples, Tolerance(max_error, min_agreement), output, device, json)
    raise Exit(0 if found else 1)
