"""A `send` that writes a table: which requests are sent again, and which results become rows.

The table always holds the job's first rows, with no gaps. So the job stops at the first result that a
healthy service would not have given, and `--resume` goes on from there.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from inferlane import Result
from inferlane.files._paths import counted
from inferlane_cli.commands.send.input_files import InputFiles
from inferlane_cli.output.printing import Reading
from inferlane_cli.output.table.paths import is_table
from inferlane_cli.output.table.rows import RowMaker
from inferlane_cli.output.table.table import Table
from inferlane_schemas import errors
from inferlane_schemas.errors import SetupError, printable
from inferlane_schemas.wire.model_info import ModelInfo

# These say nothing about the row, which may well succeed later.
SERVICE_FAULTS = (
    errors.UNAVAILABLE,
    errors.UNKNOWN_MODEL,
    errors.UNAUTHORIZED,
    errors.OVERLOADED,
    errors.DROPPED,
    errors.DEADLINE_EXCEEDED,
    errors.STATE_LOST,
)


@contextmanager
def table_for(
    output: str | None, inputs: InputFiles, resume: bool, overwrite: bool, draw: str | None
) -> Iterator[Table | None]:
    """None if `--output` names no table."""
    if output is None or not is_table(output):
        if resume or overwrite:
            flag = "--resume" if resume else "--overwrite"
            raise SetupError(f"{flag} is for a table; add --output results.jsonl or --output results.parquet")
        yield None
        return
    if resume and overwrite:
        raise SetupError("--resume keeps the rows so far, and --overwrite discards them; give only one")
    if resume and draw:
        raise SetupError("--draw would lack the frames of earlier runs; leave it out with --resume")
    if os.path.exists(output) and inputs.holds(Path(output)):  # noqa: PTH110
        raise SetupError(f"{printable(output)} is one of the inputs; move it, or choose another --output")
    with Table(Path(output), "resume" if resume else "overwrite" if overwrite else "new") as table:
        yield table


class Job:
    """`table` has begun. Requests are counted from the job's first, whichever run sends them."""

    def __init__(self, table: Table, info: ModelInfo, with_ids: bool) -> None:
        self._table, self._info = table, info
        self._rows = RowMaker(info, with_ids)
        self.done = table.totals[0]
        # State and windows are rebuilt by sending their history again. Only state is reset with a segment.
        self.first_to_send = 0 if info.windowed else table.fresh_row if info.stateful else self.done

    def add(self, result: Result, reading: Reading, single: bool, ends_segment: bool) -> bool:
        """Returns False for a row that the table has already. Raises SetupError if the job must stop."""
        source = printable(reading.record["meta"]["source"])
        if result.error and result.error.code in SERVICE_FAULTS:
            raise SetupError(f"stopped at {source}: {printable(str(result.error))}")
        if result.version not in (None, self._info.version):
            raise SetupError(
                f"stopped at {source}: the model's version changed from {self._info.version} to "
                f"{result.version}; serve the earlier one again, or start again with --overwrite"
            )
        if self.first_to_send + result.seq < self.done:
            return False
        resets_state = self._info.stateful and ends_segment and not result.error
        self._table.append(self._rows.row(result, reading, single), resets_state)
        return True


@contextmanager
def finishing(table: Table) -> Iterator[None]:
    """Finish the table if the block ends well, and say how far it is either way."""
    name = printable(str(table.path))
    if (done := table.totals[0]) and not table.finished:
        print(f"resuming {name} after {counted(done, 'row')}", file=sys.stderr, flush=True)
    try:
        yield
        if not table.finished:
            table.finish()
    except BaseException:
        kept = f"{table.totals[0]:,}"
        print(f"{name} is unfinished, with {kept} row(s) kept; --resume goes on from there", file=sys.stderr)
        raise
    rows, failures = table.totals
    print(f"{name} is complete: {rows:,} row(s), {failures:,} failed", file=sys.stderr)
