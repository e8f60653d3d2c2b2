"""A table on disk, from its first row to its final name.

A table `NAME` has a job file `.NAME.job`, and a journal `NAME.partial` until it is finished. The order of
the steps leaves something that `--resume` can take up, wherever the process dies:

1. The journal is locked and emptied, and then the job file is written.
2. Rows are appended to the journal.
3. The job file gets the totals, and then the table gets its name. So `NAME` is always complete.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, Self

import msgspec
import numpy as np

from inferlane_cli.output.table.job_file import FORMAT, Identity, JobFile, read_job_file
from inferlane_cli.output.table.journal import Journal
from inferlane_cli.output.table.paths import job_file_of, journal_of
from inferlane_cli.output.table.rows import Row
from inferlane_schemas.errors import SetupError, printable
from inferlane_schemas.extras import extra

Mode = Literal["new", "resume", "overwrite"]


def _jsonable(value: object) -> object:
    if isinstance(value, complex):
        return [value.real, value.imag]
    assert isinstance(value, np.ndarray)
    return value.tolist()


class Table:
    """Making one refuses an output that is in the way, and changes nothing. `begin` starts the writing."""

    def __init__(self, path: Path, mode: Mode) -> None:
        self.path, self._mode = path, mode
        self._name = printable(str(path))
        self._job_path = job_file_of(path)
        self._is_parquet = path.suffix.lower() == ".parquet"
        self._encode = msgspec.json.Encoder(enc_hook=_jsonable).encode
        if self._is_parquet:
            with extra("parquet", "writing Parquet"):
                from inferlane_cli.output.table.parquet import encode
            self._encode = encode
        self.finished = False
        with self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._journal = Journal(journal_of(path))
        try:
            with self._writing():
                self._earlier = self._earlier_job()
        except BaseException:
            self.close()
            raise

    def _earlier_job(self) -> JobFile | None:
        """The job to go on with, if any."""
        exists, begun = self.path.exists(), not self._journal.is_empty
        if exists and not self.path.is_file():
            raise SetupError(f"{self._name} is not a regular file; choose another --output")
        if self._mode == "overwrite" or not (exists or begun):
            return None
        if self._mode == "new" and exists:
            raise SetupError(
                f"{self._name} exists; add --overwrite to replace it, or choose another --output"
            )
        if self._mode == "new":
            raise SetupError(
                f"{self._name} is unfinished; add --resume to go on, or --overwrite to start again"
            )
        job = read_job_file(self._job_path)
        if job is None or (exists and job.totals is None):
            raise SetupError(
                f"cannot resume {self._name}: {printable(self._job_path.name)} is missing or is another "
                "job's, so its rows cannot be trusted; add --overwrite in place of --resume"
            )
        return job

    @property
    def resumes(self) -> bool:
        """Whether `begin` will keep an earlier run's rows."""
        return self._earlier is not None

    def begin(self, identity: Identity) -> None:
        """Raises SetupError if the job to resume is another than this one."""
        # As it will be read back, with lists in place of tuples.
        identity = msgspec.json.decode(msgspec.json.encode(identity), type=Identity)
        if self._earlier and (change := identity.change_from(self._earlier.identity)):
            raise SetupError(
                f"cannot resume {self._name}: {printable(change)}; "
                "run it as it was, or start again with --overwrite"
            )
        self._job = self._earlier or JobFile(FORMAT, identity)
        with self._writing():
            if not self._earlier:
                self._journal.clear()
                self.path.unlink(missing_ok=True)
                self._job.save(self._job_path)
            elif self.path.exists():
                self.finished = True
                self._journal.clear()
            else:
                self._journal.recover()

    @property
    def totals(self) -> tuple[int, int]:
        """The numbers of rows and of failures so far, earlier runs' included."""
        if self.finished and self._job.totals:
            return self._job.totals
        return self._journal.rows, self._journal.failures

    @property
    def fresh_row(self) -> int:
        """The latest known row, of those written or the next, that starts from fresh state."""
        # After a power cut, the journal can be older than the job file.
        return self._job.fresh_row if self._job.fresh_row <= self._journal.rows else 0

    def append(self, row: Row, resets_state: bool) -> None:
        with self._writing():
            self._journal.append(self._encode(row), row["error"] is not None)
            if resets_state:
                self._job.fresh_row = self._journal.rows
                self._job.save(self._job_path)

    def finish(self) -> None:
        with self._writing():
            self._journal.sync()
            self._job.totals = self.totals
            self._job.save(self._job_path)
            if self._is_parquet:
                self._convert()
                self._journal.clear()
            else:
                if os.name == "nt":
                    # Windows does not rename an open file.
                    self._journal.close()
                self._journal.path.replace(self.path)
        self.finished = True

    def _convert(self) -> None:
        from inferlane_cli.output.table.parquet import write_parquet

        # The name is fixed, so that the next run replaces what a kill leaves.
        new = self.path.with_name(f".{self.path.name}.new")
        try:
            write_parquet(self._journal.lines, new)
            with new.open("r+b") as file:
                os.fsync(file.fileno())
            new.replace(self.path)
        finally:
            new.unlink(missing_ok=True)

    def close(self) -> None:
        # After a full disk, closing fails again. That was reported, and the torn line will be cut off.
        with suppress(OSError):
            if not self._journal.path.stat().st_size:
                self._journal.path.unlink()
        with suppress(OSError):
            self._journal.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"cannot write {self._name}: {error.strerror or error}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
