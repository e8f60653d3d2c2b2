"""What `--detect` asks of a model or a pipeline. Whatever cannot work is refused before anything is sent."""

from typing import get_args

from inferlane_cli.output.detections import REQUIRED
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.wire.common import PIPELINE
from inferlane_schemas.wire.detection import Detect, Kind
from inferlane_schemas.wire.model_info import ModelInfo


def check_flags(detect: bool, kind: Kind | None, min_score: float | None, draw: str | None) -> None:
    for flag, value in {"--kind": kind, "--min-score": min_score, "--draw": draw}.items():
        if value is not None and not detect:
            raise SetupError(f"{flag} is for detections; add --detect")


def request_for(info: ModelInfo, kind: Kind | None, min_score: float | None) -> Detect | None:
    """None for a pipeline, whose own nodes ask for boxes."""
    name = quoted(info.name)
    if info.provider != PIPELINE:
        if not (kind or info.detector):
            raise SetupError(
                f"the files of model {name} do not say what kind of detector it is; if it is one, "
                f"add --kind with one of {', '.join(get_args(Kind))}"
            )
        return Detect(kind=kind, min_score=min_score)
    outputs = {port.name for port in info.outputs if not port.listed}
    if missing := [output for output in REQUIRED if output not in outputs]:
        raise SetupError(
            f"pipeline {name} has no output {', '.join(missing)} for --detect to show; "
            "set detect = true on its model's node, and add those to the pipeline's outputs"
        )
    if kind or min_score is not None:
        raise SetupError(
            f"{name} is a pipeline, which takes neither --kind nor --min-score; "
            "set them on its model's node, as in detect = { min_score = 0.5 }"
        )
    return None
