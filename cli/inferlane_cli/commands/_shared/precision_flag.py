"""`--precision`, for all the models that a command loads."""

from typing import Annotated

from typer import Option

from inferlane_schemas.config import tables

Precision = Annotated[
    tables.Precision | None, Option(help="Compute at a lower precision, on OpenVINO, CUDA or TensorRT.")
]


def set_precision(config: tables.Config, precision: tables.Precision | None) -> None:
    for model in config.models.values():
        model.precision = precision or model.precision
