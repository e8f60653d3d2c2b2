"""Follows the configuration and the model files while a service runs.

The reloader's thread polls the files. SIGHUP, or a change that has settled, starts a reload in three steps:

1. Read the sources again, and load what is new or changed in trial processes (`trial_loads.py`).
2. Check the pipelines against the ports that the trials found (`pipeline_fit.py`).
3. Copy what passed (`model_copies.py`), and have the workers and the broker switch to it (`rollout.py`).

An edit of the configuration file is adopted whole or not at all. Each model file is adopted or refused
separately. Whichever step fails, the versions in service go on serving. The error stays in the status, and
the reload is retried when one of its files changes.
"""

import logging
import math
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue

from msgspec.structs import replace

from inferlane_cli.reloading.file_watch import FileWatch
from inferlane_cli.reloading.model_copies import Changed, ModelCopy
from inferlane_cli.reloading.pipeline_fit import choose_fitting
from inferlane_cli.reloading.rollout import Rollout, Version, Versions
from inferlane_cli.reloading.trial_loads import PATIENCE_S, TrialLoads
from inferlane_cli.supervisor.private_folder import PrivateFolder
from inferlane_cli.supervisor.sizing import definitions_in
from inferlane_schemas.config.load import Reading
from inferlane_schemas.config.tables import Config, ModelConfig
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.pipelines.graph import compile_graphs
from inferlane_schemas.wire.status import CONFIGURATION
from inferlane_worker.assignment import stamp, text_of

log = logging.getLogger("inferlane.serve")
POLL_S = 0.5
# Sources that cannot be read do not say which paths to watch, so they are tried again this often.
_READ_AGAIN_S = 2.0


class _StillLoading(Exception):
    """An edit of the configuration waits for a trial load that is still running."""


class ReloadHooks:
    """What a reloader needs from its service."""

    def read(self) -> Reading:
        """Read the sources again. Raises SetupError."""
        raise NotImplementedError

    def extra_models(self) -> Mapping[str, ModelConfig]:
        """Models that come from outside the configuration, such as Frigate's uploads."""
        return {}

    def needs_restart(self, config: Config) -> str | None:
        """A message if `config` changes settings that a reload cannot."""
        return None

    def apply(self, config: Config, versions: Versions) -> None:
        """Switch the service's own broker, if it has one, to this configuration. Raises SetupError."""

    def show_errors(self, errors: Mapping[str, str]) -> None:
        """Put these errors in the status, in place of the earlier ones."""


class Reloader:
    def __init__(self, hooks: ReloadHooks, rollout: Rollout | None, folder: PrivateFolder | None) -> None:
        """A broker without workers of its own has no rollout, and no folder for copies."""
        self._hooks = hooks
        self._rollout = rollout
        self._trials = TrialLoads(rollout, lambda: self.request(forced=False)) if rollout else None
        self._folder = folder
        # The reading that is in effect, and the paths that the latest reading depends on.
        self._reading = Reading(Config())
        self._sources: list[Path] = []
        # The versions in service. The supervisor's thread reads this, so it is replaced, never changed.
        self._versions: Versions = {}
        self._generations = count()
        self._errors: dict[str, str] = {}
        self._watch = FileWatch()
        # Copies that are out of service, with their models' names. A starting worker may still read one.
        self._retired: list[tuple[str, ModelCopy]] = []
        self._read_at = math.inf
        # Each entry asks for a reload, and says whether it is forced. A signal handler may add one.
        self._requests: SimpleQueue[bool] = SimpleQueue()
        self._stopped = False

    @property
    def names(self) -> list[str]:
        return list(self._versions)

    def start(self, reading: Reading) -> None:
        """Start the first workers. Raises SetupError."""
        self._reading = reading
        _log_notes(reading, ())
        if not self._rollout:
            return
        self._versions = self._wanted(reading, {})
        try:
            loaded = self._rollout.start(self._versions)
        except SetupError:
            if reading.is_one_file or not reading.watched or self._stopped:
                raise
            # One bad model in a folder must not stop the others, so load them as a reload would.
            self._versions = {}
            self._rollout.prune({})
            self._adopt(reading, forced=False, changing=(), timeout_s=None)
            if not self._versions:
                raise
            return
        for name, reports in loaded.items():
            # If the file changed between two workers' loads, keep the outdated load, to cause a reload.
            self._versions[name].loaded = min(
                reports, key=lambda each: stamp(each.files) == each.stamp, default=None
            )

    def run(self) -> None:
        """Follow changes until `stop`."""
        if self._rollout and not self._stopped:
            for name, version in self._versions.items():
                with suppress(Changed):
                    self._make_copy(name, version)
            self._rollout.prune(self._versions)
        # The sources may have changed while the first workers loaded.
        self.request(forced=False)
        while not self._stopped:
            requests = []
            with suppress(Empty):
                requests.append(self._requests.get(timeout=POLL_S))
                while True:
                    requests.append(self._requests.get_nowait())
            has_changed, changing = self._watch.poll()
            is_due = (has_changed or time.monotonic() >= self._read_at) and changing.isdisjoint(self._sources)
            if (requests or is_due) and not self._stopped:
                self._reload(any(requests), () if any(requests) else changing)
            self._remove_retired()

    def request(self, forced: bool) -> None:
        """Ask for a reload now. With `forced`, load every model again, changed or not."""
        self._requests.put(forced)

    def stop(self) -> None:
        self._stopped = True
        self.request(forced=False)

    def restore_copies(self, names: list[str]) -> None:
        """Rewrite these models' copies if they were deleted. Raises OSError."""
        for version in map(self._versions.get, names):
            if version and version.copy:
                version.copy.restore()

    # One reload

    def _paths(self) -> list[Path]:
        return [*self._sources, *(path for version in self._versions.values() for path in version.files)]

    def _reload(self, forced: bool, changing: Collection[Path]) -> None:
        """Models whose files are still `changing` are left for a later reload."""
        stamps = {path: stamp([path]) for path in self._paths() if path not in changing}
        errors: dict[str, str] = {}
        if forced and self._trials:
            self._trials.forget()
        try:
            self._read_at = time.monotonic() + _READ_AGAIN_S
            reading = self._hooks.read()
            self._sources, self._read_at = reading.watched, math.inf
            errors = self._adopt(reading, forced, changing)
            if note := self._hooks.needs_restart(reading.config):
                errors[CONFIGURATION] = note
        except Exception as error:
            if not isinstance(error, SetupError | _StillLoading):
                self._read_at = time.monotonic() + _READ_AGAIN_S
                log.error("could not reload: %r", error, exc_info=not isinstance(error, OSError))
            # Keep the earlier configuration, but still follow its model files.
            with suppress(Exception):
                errors = self._adopt(self._reading, forced, changing)
            if not isinstance(error, _StillLoading):
                why = _sentence(text_of(error))
                errors[CONFIGURATION] = f"{why} The change is refused, and the service runs as before."
        if self._stopped:
            return
        for name, text in errors.items():
            if forced or self._errors.get(name) != text:
                log.error("%s", text)
        if self._errors and not errors:
            log.info("the service agrees with its files again")
        self._errors = errors
        self._hooks.show_errors(errors)
        # A path with no stamp from before this reload counts as changed, so that nothing is missed.
        tried = self._trials.end_reload() if self._trials else {}
        self._watch.stamps = {**tried, **{path: stamps.get(path, ()) for path in self._paths()}}

    def _wanted(self, reading: Reading, extra: Mapping[str, ModelConfig]) -> dict[str, Version]:
        """The versions in service where their definitions are unchanged, and new ones for the rest."""
        wanted = {name: self._versions[name] for name in reading.refused if name in self._versions}
        for name, definition in {**extra, **definitions_in(reading.config)}.items():
            version = self._versions.get(name)
            if not version or version.definition != definition:
                version = Version(definition, next(self._generations), reading.versions.get(name))
            wanted[name] = version
        return wanted

    def _adopt(
        self, reading: Reading, forced: bool, changing: Collection[Path], timeout_s: float | None = PATIENCE_S
    ) -> dict[str, str]:
        """Put what loads and fits into service. Returns the rest's errors; SetupError refuses everything."""
        if not self._trials:
            self._apply(reading, reading.config, {})
            return {}
        before, wanted = self._versions, self._wanted(reading, self._hooks.extra_models())
        in_file = definitions_in(reading.config) if reading.is_one_file else {}
        # An edit's versions must all load. Each candidate is adopted or refused separately.
        edited, candidates = {}, {}
        for name, version in wanted.items():
            is_new = version is not before.get(name)
            if is_new and name in in_file:
                edited[name] = version
            elif any(path in changing for path in version.files):
                continue
            elif is_new:
                candidates[name] = version
            elif self._is_due(name, version, forced) and name not in reading.refused:
                candidates[name] = Version(
                    version.definition, next(self._generations), version.repository_version
                )
        unloaded = self._trials.run(edited | candidates, wanted | candidates, before, timeout_s)
        errors = {name: error for name, error in unloaded.items() if error}
        for name in edited.keys() & errors.keys():
            raise SetupError(errors[name])
        if edited.keys() & unloaded.keys():
            raise _StillLoading
        certain = {
            name: edited.get(name) or before[name] for name in wanted if name in edited or name in before
        }
        loaded = {name: version for name, version in candidates.items() if name not in unloaded}
        pipelines = reading.config.pipelines
        unedited = [
            name for name, each in pipelines.items() if each == self._reading.config.pipelines.get(name)
        ]
        chosen, misfits = choose_fitting(compile_graphs(reading.config), unedited, certain, loaded)
        try:
            self._roll_out(reading, chosen)
        except SetupError as error:
            if reading.is_one_file and reading.config != self._reading.config:
                raise
            errors |= dict.fromkeys(loaded, text_of(error))
        errors |= misfits | reading.refused
        for name in errors.keys() & before.keys():
            errors[name] = f"{_sentence(errors[name])} Version {before[name].label} goes on serving."
        return errors

    def _is_due(self, name: str, version: Version, forced: bool) -> bool:
        if self._trials and self._trials.is_late(name):
            return True
        if version.is_model:
            return forced or version.has_changed
        # A restart loses a function's state, so it waits for SIGHUP. A failed restart is then retried.
        return version.has_changed and (forced or name in self._errors)

    def _roll_out(self, reading: Reading, versions: Versions) -> None:
        """Put these versions into service. On SetupError, the earlier versions are back in service."""
        assert self._rollout
        in_use = before = self._versions
        new = {name: version for name, version in versions.items() if version is not before.get(name)}
        try:
            for name, version in new.items():
                self._make_copy(name, version)
            self._rollout.prepare(versions)
            # The broker must not wait for a folder's model that did not load.
            listed = reading.config.models.keys() | reading.refused.keys()
            models = {
                name: v.definition
                for name, v in versions.items()
                if name in listed and isinstance(v.definition, ModelConfig)
            }
            earlier = self._reading
            self._apply(reading, replace(reading.config, models=models), versions)
            try:
                self._rollout.commit(versions, before)
            except SetupError:
                self._reading = earlier
                raise
            in_use = versions
        except Changed:
            self._read_at = time.monotonic() + POLL_S
        finally:
            self._versions = in_use
            self._rollout.prune(in_use)
            used = set(in_use.values())
            for name, version in (*before.items(), *new.items()):
                if version.copy and version not in used:
                    self._retired.append((name, version.copy))
        _log_changes(before, in_use)

    def _remove_retired(self) -> None:
        for name, copy in self._retired.copy():
            if not (self._rollout and self._rollout.is_reading(name)):
                copy.remove()
                self._retired.remove((name, copy))

    def _apply(self, reading: Reading, config: Config, versions: Versions) -> None:
        self._hooks.apply(config, versions)
        _log_notes(reading, self._reading.notes)
        if reading.config.pipelines != self._reading.config.pipelines:
            names = ", ".join(map(quoted, reading.config.pipelines)) or "none"
            log.info("the pipelines have changed, and are now: %s", names)
        self._reading = reading

    def _make_copy(self, name: str, version: Version) -> None:
        """Raises Changed if the files are no longer those that were loaded."""
        if self._folder and version.loaded and version.is_model and not version.copy:
            try:
                version.copy = ModelCopy(version.loaded, self._folder, str(version.generation))
            except OSError as error:
                if version.has_changed:
                    raise Changed from None
                log.warning(
                    "cannot keep a copy of model %s in %s: %s; make room there, or set TMPDIR",
                    quoted(name),
                    self._folder.path,
                    error.strerror or error,
                )


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


def _log_notes(reading: Reading, known: Collection[str]) -> None:
    for note in reading.notes:
        if note not in known:
            log.warning("%s", note)


def _log_changes(before: Versions, after: Versions) -> None:
    for name, version in {**before, **after}.items():
        kind = "model" if version.is_model else "function"
        if name not in after:
            log.info("%s %s removed", kind, quoted(name))
        elif version is not before.get(name):
            what = "reloaded" if name in before else "added"
            log.info("%s %s %s: version %s", kind, quoted(name), what, version.label)
