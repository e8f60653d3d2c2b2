"""Runs the search, shows each candidate, and writes the best as a new file."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from inferlane_cli.commands._shared.bf16_advice import bf16_advice
from inferlane_cli.commands._shared.model_choice import choose
from inferlane_cli.commands.optimize.judging import Tolerance
from inferlane_cli.commands.optimize.precisions import device_for
from inferlane_cli.commands.optimize.search import Candidate, Search, best
from inferlane_cli.output.model_summary import model_table
from inferlane_cli.output.printing import print_line
from inferlane_schemas.config.load import load_sources
from inferlane_schemas.errors import SetupError, printable
from inferlane_worker.devices.names import parse_devices
from inferlane_worker.loading.makers.recipes import find_recipes
from inferlane_worker.models.files.side_files import read_side_files
from inferlane_worker.models.model import Model

_ROW = "{:<14}{:>9}{:>9}{:>11}  {}"


def run_optimize(
    source: Path,
    name: str | None,
    samples: Sequence[str],
    tolerance: Tolerance,
    output: Path | None,
    device: str | None,
    as_json: bool,
) -> bool:
    """Whether any candidate qualifies."""
    say = partial(print_line, silent=as_json)
    models = load_sources([source]).models
    name = choose(models, name)
    path = models[name].path
    output = output or path.parent / f"{path.stem}.optimized.onnx"
    # If the model is missing, let the search report that: it is the likelier mistake.
    if os.path.isfile(path):  # noqa: PTH113
        _check_new(output)
    if device := device_for(models[name], device):
        parse_devices(device)
    search = Search(name, models[name], samples, tolerance)
    _check_preparation(search.original, output)
    rows, milliseconds = search.stopwatch.rows, search.stopwatch.milliseconds()
    say(f"{name}: {milliseconds:.3g} ms for a batch of {rows}, on one CPU thread")
    say(f"calibrating on {len(search.calibrating)} samples, judging by {len(search.judging)} others")
    if not device and search.original.has_float32_layers and (advice := bf16_advice("run this again")):
        say(advice)
    say()
    say(_ROW.format("candidate", "speed-up", "error", "agreement", "verdict"))
    tried = []
    with tempfile.TemporaryDirectory(prefix="inferlane-") as folder:
        for candidate in search.run(Path(folder)):
            tried.append(candidate)
            say(_ROW.format(*_cells(candidate)))
        if chosen := best(tried):
            _write_new(Path(folder, f"{chosen.name}.onnx"), output)
    lowered = []
    for candidate in search.run_precisions(device) if device else ():
        lowered.append(candidate)
        say(_ROW.format(*_cells(candidate)))
    setting, tried = best(lowered), tried + lowered
    say()
    if chosen:
        say(f"wrote {output}: {chosen.name}, {chosen.speedup:.2f} times as fast")
        say("Nothing uses it until you serve it. Check it on your own test data first.")
    if setting and setting.settings:
        instead = "Instead of that, " if chosen else ""
        say(f"{instead}{setting.name} is {setting.speedup:.2f} times as fast, with the same file.")
        if "max_error" in setting.settings:
            say("It needs max_error because the made-up inputs at load give a larger error.")
        say("To use it, give its table these keys:")
        say()
        for line in model_table(name, {"path": str(path.absolute())} | setting.settings):
            say(line)
    elif not chosen:
        say(f"no candidate qualifies, so nothing was written{_advice(tried, tolerance)}")
    if as_json:
        report = {
            "model": name,
            "calibration_samples": len(search.calibrating),
            "evaluation_samples": len(search.judging),
            "batch_rows": rows,
            "batch_ms": milliseconds,
            "candidates": list(map(_fields, tried)),
            "chosen": chosen.name if chosen else None,
            "output": str(output) if chosen else None,
            "settings": setting and setting.settings,
        }
        print(json.dumps(report))
    return bool(chosen or setting)


def _check_new(output: Path) -> None:
    if os.path.lexists(output):
        raise SetupError(printable(f"{output} exists, and is never replaced; remove it, or give --output"))
    if not (os.path.isdir(output.parent) and os.access(output.parent, os.W_OK | os.X_OK)):  # noqa: PTH112
        raise SetupError(printable(f"cannot write {output}; give --output in a folder that you may write to"))


def _check_preparation(model: Model, output: Path) -> None:
    """Refuse an output folder that lacks the side files that say how to prepare the model's frames."""
    there = find_recipes(model.metadata, read_side_files(output.absolute()), model.inputs, model.outputs)
    for name, recipe in model.recipes.items():
        if name not in there or replace(there[name], origin=recipe.origin) != recipe:
            raise SetupError(
                printable(
                    f"{output} would not prepare frames as the model's {recipe.origin} says; "
                    "copy the model's JSON files into that folder first, or leave out --output"
                )
            )


def _write_new(candidate: Path, output: Path) -> None:
    try:
        with candidate.open("rb") as source, output.open("xb") as target:
            try:
                shutil.copyfileobj(source, target)
                target.flush()
            except BaseException:
                output.unlink()
                raise
    except OSError as error:
        raise SetupError(
            printable(f"cannot write {output}: {error.strerror}; give another --output")
        ) from None


def _cells(candidate: Candidate) -> list[str]:
    closeness = candidate.closeness
    return [
        candidate.name,
        f"{candidate.speedup:.2f}" if candidate.speedup else "-",
        f"{closeness.error:.4f}" if closeness else "-",
        f"{closeness.agreement:.3f}" if closeness and closeness.agreement is not None else "-",
        candidate.fault or "qualifies",
    ]


def _fields(candidate: Candidate) -> dict[str, Any]:
    closeness = candidate.closeness
    return {
        "name": candidate.name,
        "speedup": candidate.speedup,
        "errors": closeness and {n: e if e < math.inf else None for n, e in closeness.errors.items()},
        "agreement": closeness and closeness.agreement,
        "batched": candidate.batched,
        "rejected": candidate.fault,
    }


def _advice(tried: Sequence[Candidate], tolerance: Tolerance) -> str:
    near = [(c.name, c.closeness) for c in tried if c.near_miss and c.closeness]
    name, closeness = min(near, key=lambda pair: pair[1].error, default=("", None))
    if closeness is None or closeness.error == math.inf:
        return ""
    flags = []
    if tolerance.min_agreement is not None and closeness.agreement is not None:
        flags.append(f"--min-agreement {math.floor(closeness.agreement * 1000) / 1000:g}")
    if not flags or Tolerance(tolerance.max_error, 0).fault(closeness):
        flags.append(f"--max-error {math.ceil(closeness.error * 1000) / 1000:g}")
    return f"; {name} would with {' '.join(flags)}"
