"""Reads up to a job's first good row before its table is touched, so that a wrong command costs nothing."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import chain
from tempfile import SpooledTemporaryFile

from inferlane.files import Item
from inferlane_cli.commands.send.input_files import InputFiles
from inferlane_schemas.errors import SetupError, printable

# Any number of errors may come before the first good row. Beyond this size they wait on disk.
_MAX_HELD_BYTES = 1 << 20


@contextmanager
def readable(items: Iterable[Item], inputs: InputFiles) -> Iterator[Iterable[Item]]:
    """The same items, read only once. Raises SetupError if a source is missing or every item is an error."""
    if missing := inputs.first_missing():
        raise SetupError(_described(missing))
    unread, first_error = iter(items), None
    with SpooledTemporaryFile(_MAX_HELD_BYTES, "w+") as errors:
        for item in unread:
            if item.error is None:
                errors.seek(0)
                yield chain((Item(**json.loads(line)) for line in errors), [item], unread)
                return
            first_error = first_error or item
            errors.write(json.dumps(asdict(item)) + "\n")
    cause = _described(first_error) if first_error else "the inputs are empty"
    raise SetupError(f"no row can be read, so nothing was written: {cause}")


def _described(item: Item) -> str:
    return f"{printable(item.source)}: {item.error}"
