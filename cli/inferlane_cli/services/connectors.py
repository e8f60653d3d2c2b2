"""Keeps one child process for each source and each sink in the configuration."""

import logging
import threading
from collections.abc import Callable

from inferlane_cli.services.sink_files import SinkFiles
from inferlane_cli.supervisor.messages import Connector, Dialing, SinkAssignment, SourceAssignment
from inferlane_cli.supervisor.supervisor import Child, Supervisor
from inferlane_schemas.config.tables import Config
from inferlane_schemas.errors import SetupError, choices, quoted

log = logging.getLogger("inferlane.serve")


def check_connectors(config: Config) -> None:
    """Raises SetupError. A file that names no model is for a broker elsewhere, which may have any."""
    known = [*config.models, *config.pipelines]
    for name, source in config.sources.items():
        from inferlane_gateway.sources.run import check_source

        if known and source.model not in known:
            raise SetupError(
                f"source {quoted(name)}: no model or pipeline is called {quoted(source.model)}; "
                f"{choices(source.model, known)}"
            )
        if source.model in config.pipelines and (source.detect or source.top):
            advice = "set detect = true on its model's node" if source.detect else "rank in a function node"
            key = "detect" if source.detect else "top"
            raise SetupError(f"source {quoted(name)}: a pipeline does not take {key}; {advice} instead")
        check_source(name, source)
    for name, sink in config.sinks.items():
        from inferlane_gateway.sinks.run import check_sink

        check_sink(name, sink)


class Connectors:
    def __init__(self, supervisor: Supervisor, dialing: Dialing, files: SinkFiles) -> None:
        self._supervisor = supervisor
        self._dialing = dialing
        self._files = files
        self._children: dict[str, Child] = {}
        self._lock = threading.Lock()
        self._is_stopping = False

    def __bool__(self) -> bool:
        return bool(self._children)

    def follow(self, config: Config) -> None:
        """Start what is new, stop what is gone, and restart what has changed."""
        wanted = {assignment.name: assignment for assignment in self._assignments(config)}
        with self._lock:
            if self._is_stopping:
                return
            for name, child in list(self._children.items()):
                if child.assignment != wanted.get(name):
                    log.info("%s %s", name, "changed" if name in wanted else "removed")
                    self._supervisor.remove(self._children.pop(name))
            for name, assignment in wanted.items():
                if name not in self._children:
                    self._children[name] = self._supervisor.add(assignment)

    def _assignments(self, config: Config) -> list[Connector]:
        resume = self._files.path_for
        return [
            *(SinkAssignment(name, each, self._dialing, resume(name)) for name, each in config.sinks.items()),
            *(SourceAssignment(name, each, self._dialing) for name, each in config.sources.items()),
        ]

    def stop(self, give_up: Callable[[], bool], between: Callable[[], None] = lambda: None) -> None:
        """Stop the sources, call `between`, and stop the sinks, which by then have every result."""
        with self._lock:
            self._is_stopping = True
        self._finish(SourceAssignment, give_up)
        between()
        self._finish(SinkAssignment, give_up)

    def _finish(self, kind: type[Connector], give_up: Callable[[], bool]) -> None:
        children = [child for child in self._children.values() if isinstance(child.assignment, kind)]
        self._supervisor.finish(children, give_up)
