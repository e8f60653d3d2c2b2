"""`--pooling` and `--normalize`, for the text models whose folders do not say how to pool."""

from typing import Annotated

from msgspec.structs import replace
from typer import Option

from inferlane_schemas.config import tables
from inferlane_schemas.errors import SetupError, quoted
from inferlane_worker.models.files.side_files import POOLING, TOKENIZER, has_side_file

Pooling = Annotated[
    tables.Pooling | None, Option(help="How to pool, for text models whose folders do not say.")
]
Normalize = Annotated[bool, Option("--normalize", help="With --pooling: give embeddings a length of 1.")]


def set_pooling(config: tables.Config, pooling: tables.Pooling | None, normalize: bool) -> None:
    if not pooling:
        if normalize:
            raise SetupError(
                "--normalize goes with --pooling; otherwise set text.normalize in the model's table"
            )
        return
    text_models = {
        name: model for name, model in config.models.items() if has_side_file(model.path, TOKENIZER)
    }
    if not text_models:
        raise SetupError(f"--pooling is for a model that has a {TOKENIZER}, and there is none")
    models = [model for model in text_models.values() if not has_side_file(model.path, POOLING)]
    if not models:
        raise SetupError(
            f"model {quoted(next(iter(text_models)))} says how to pool in its {POOLING}, which --pooling "
            "does not override; leave the flag out, or set text.pooling in the model's table"
        )
    for model in models:
        table = model.text or tables.TextConfig()
        model.text = replace(table, pooling=pooling, normalize=normalize or table.normalize)
