"""Whether `--output` names a table or a folder, and the names of a table's files."""

import os
from pathlib import Path

from inferlane_schemas.errors import SetupError, printable

_WRITTEN = (".jsonl", ".parquet")
# Whoever gives one of these wants a table, and would be surprised by a folder.
_NOT_WRITTEN = (
    *(".csv", ".tsv", ".txt", ".json", ".ndjson", ".xls", ".xlsx", ".ods"),
    *(".pq", ".arrow", ".feather", ".orc", ".avro", ".sqlite", ".gz", ".zst"),
)


def _file_suffix(output: str) -> str:
    """A folder that exists, or a name that ends in a slash, is a folder whatever its suffix."""
    is_folder = output.endswith(("/", os.sep)) or os.path.isdir(output)  # noqa: PTH112
    return "" if is_folder else Path(output).suffix.lower()


def is_table(output: str) -> bool:
    return _file_suffix(output) in _WRITTEN


def check_suffix(output: str) -> None:
    if (suffix := _file_suffix(output)) in _NOT_WRITTEN:
        raise SetupError(
            f"--output {printable(output)}: a table is written as {' or '.join(_WRITTEN)}, not {suffix}; "
            "for a folder of that name, end it with /"
        )


def journal_of(table: Path) -> Path:
    return table.with_name(f"{table.name}.partial")


def job_file_of(table: Path) -> Path:
    return table.with_name(f".{table.name}.job")


def own_files(table: Path) -> list[Path]:
    """The files that a job wrote. Without a job file, a file with the table's name may be an input."""
    beside = [journal_of(table), job_file_of(table)]
    return [table, *beside] if os.path.exists(job_file_of(table)) else beside  # noqa: PTH110
