"""Decides which new versions of models and functions fit the pipelines."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from inferlane_cli.reloading.rollout import Version, Versions
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.pipelines.graph import Graph
from inferlane_schemas.pipelines.wiring import takes_all_of, wire_all
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.sizes import describe


def choose_fitting(
    graphs: Mapping[str, Graph], unedited: Collection[str], certain: Versions, candidates: Versions
) -> tuple[dict[str, Version], dict[str, str]]:
    """Returns `certain` updated with the candidates that fit the pipelines, and why the others do not fit.

    A candidate does not fit if one of the `unedited` pipelines would then refuse requests that it takes now.
    Raises SetupError if the pipelines fit neither all of the candidates nor none of them.
    """
    promised: dict[str, ModelInfo] = {}
    with suppress(SetupError):
        promised = {name: info for name, info in _wired(graphs, certain).items() if name in unedited}

    def fault(versions: Versions) -> str | None:
        try:
            infos = _wired(graphs, versions)
        except SetupError as error:
            return str(error)
        return next(filter(None, (_narrowing(info, infos[name]) for name, info in promised.items())), None)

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


def _wired(graphs: Mapping[str, Graph], versions: Versions) -> dict[str, ModelInfo]:
    return wire_all(graphs, {name: each.loaded.info for name, each in versions.items() if each.loaded})


def _narrowing(before: ModelInfo, after: ModelInfo) -> str | None:
    for old, new in zip(before.inputs, after.inputs, strict=True):
        if not takes_all_of(new, old):
            return (
                f"pipeline {quoted(before.name)} input {quoted(old.name)}: its callers send "
                f"{describe(old.dtype, old.shape)}, and it would take {describe(new.dtype, new.shape)}; "
                "if that is meant, give the file a new name and change the model's path"
            )
    return None
