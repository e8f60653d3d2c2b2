"""Decides which new versions of models and functions fit the pipelines."""

from collections.abc import Mapping

from inferlane_cli.rollout import Version, Versions
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.graph import Graph
from inferlane_schemas.wiring import wire_all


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
