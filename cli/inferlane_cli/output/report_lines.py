"""The lines that `bench` and `optimize` print for people as they go."""

from inferlane_schemas.errors import printable


def print_line(line: str = "", *, silent: bool) -> None:
    """`silent` is for --json, whose output must hold nothing else."""
    if not silent:
        print(printable(line), flush=True)
