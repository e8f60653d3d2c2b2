"""Chooses the one model that `bench` or `optimize` works on."""

from collections.abc import Collection

from inferlane_cli.supervisor.sizing import NO_MODEL
from inferlane_schemas.errors import SetupError, choices, quoted


def choose(known: Collection[str], name: str | None) -> str:
    if not known:
        raise SetupError(NO_MODEL)
    if name is None and len(known) > 1:
        raise SetupError(f"the configuration has {', '.join(map(quoted, known))}; name one with --model")
    if name is not None and name not in known:
        raise SetupError(f"no model is called {quoted(name)}; {choices(name, known)}")
    return next(iter(known)) if name is None else name
