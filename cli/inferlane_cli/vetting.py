"""Decides which new versions of models and functions may go into service."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from inferlane_cli.rollout import Version, Versions
from inferlane_cli.sizing import Definition
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.graph import Graph
from inferlane_schemas.wiring import wire_all
from inferlane_worker.orders import Stamp, stamp

# Loads the named versions in processes of their own, and returns the errors.
TryOut = Callable[[Versions, Sequence[str]], dict[str, str]]


class _Failed(NamedTuple):
    definition: Definition
    files: list[Path]
    stamp: Stamp
    error: str


class Trials:
    """Remembers what failed to load, and does not try it again until it has changed."""

    def __init__(self, try_out: TryOut) -> None:
        self._try_out = try_out
        self._failed: dict[str, _Failed] = {}

    def forget(self) -> None:
        self._failed.clear()

    def run(self, wanted: Versions, before: Versions, names: Sequence[str]) -> dict[str, str]:
        """Returns the error of each of `names` that does not load."""
        errors, untried = {}, {}
        for name in names:
            definition, failed = wanted[name].definition, self._failed.pop(name, None)
            if (
                failed
                and failed.definition == definition
                and failed.files
                and stamp(failed.files) == failed.stamp
            ):
                self._failed[name], errors[name] = failed, failed.error
            else:
                # A model that fails does not say which files it has. Its last version's are the best guess.
                files = [*wanted[name].files, *(before[name].files if name in before else ())]
                untried[name] = _Failed(definition, files, stamp(files), "")
        for name, error in self._try_out(wanted, list(untried)).items():
            self._failed[name], errors[name] = untried[name]._replace(error=error), error
        return errors


def fitting(
    graphs: Mapping[str, Graph], certain: Versions, candidates: Versions
) -> tuple[dict[str, Version], dict[str, str]]:
    """`certain`, with as many candidates in their places as fit the pipelines; and why the others do not.

    Raises SetupError if the pipelines fit neither all of the candidates nor none of them.
    """

    def fault(versions: Versions) -> str | None:
        try:
            wire_all(graphs, {name: each.loaded.info for name, each in versions.items() if each.loaded})
        except SetupError as error:
            return str(error)
        return None

    if not fault(chosen := {**certain, **candidates}):
        return chosen, {}
    if why := fault(chosen := dict(certain)):
        raise SetupError(why)
    errors = {}
    for name, version in candidates.items():
        if why := fault(chosen | {name: version}):
            errors[name] = f"the new version of {quoted(name)} does not fit {why}"
        else:
            chosen[name] = version
    return chosen, errors
