"""The one model that `bench` or `optimize` works on, and the flags that both have."""

from collections.abc import Collection
from typing import Annotated

from typer import BadParameter, Option

from inferlane_schemas.errors import SetupError, choices, quoted

Name = Annotated[
    str | None, Option("--model", metavar="NAME", help="Which one, if the configuration has several.")
]


def choose(known: Collection[str], name: str | None) -> str:
    if not known:
        raise SetupError("the configuration names no model; add a [models.NAME] table with its path")
    if name is None and len(known) > 1:
        raise SetupError(f"the configuration has {', '.join(map(quoted, known))}; name one with --model")
    if name is not None and name not in known:
        raise SetupError(f"no model is called {quoted(name)}; {choices(name, known)}")
    return next(iter(known)) if name is None else name


def a_number(value: float | None) -> float | None:
    """For float flags: NaN passes every range check."""
    if value != value:
        raise BadParameter("nan is not a number")
    return value
