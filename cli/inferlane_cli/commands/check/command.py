"""The flags of `inferlane check`."""

from typing import Annotated

from typer import Exit, Option

from inferlane_cli import options as o
from inferlane_cli.commands._shared import text_flags
from inferlane_schemas.config.load import load_sources


def check(
    sources: o.Sources,
    device: o.Device = None,
    precision: o.Precision = None,
    pooling: text_flags.Pooling = None,
    normalize: text_flags.Normalize = False,
    json: o.Json = False,
    graph: Annotated[bool, Option("--graph", help="Print each pipeline as a Mermaid flowchart.")] = False,
) -> None:
    """Load models without serving them: their inputs, outputs, and whether they batch."""
    from inferlane_cli.commands.check.checking import check_models

    text_flags.set_pooling(config := load_sources(sources), pooling, normalize)
    config.set_precision(precision)
    raise Exit(0 if check_models(config, device, json, graph) else 1)
