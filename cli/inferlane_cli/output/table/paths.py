"""Whether `--output` names a table or a folder."""

import os
from pathlib import Path


def is_table(output: str) -> bool:
    """A folder that exists, or a name that ends in a slash, is a folder whatever its suffix."""
    path = Path(output)
    is_folder = output.endswith(("/", os.sep)) or os.path.isdir(path)  # noqa: PTH112
    return path.suffix.lower() in (".jsonl", ".parquet") and not is_folder
