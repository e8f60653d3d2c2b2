"""What a worker process is told by its supervisor, and what it reports. Importing this loads no runtime."""

from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct, field

from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.errors import SetupError
from inferlane_schemas.pipelines.graph import FunctionSpec
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_transport.dialing import Credentials

# Each file's inode, size and times, which show whether it has changed. None for a missing file.
Stamp = tuple[tuple[int, int, int, int] | None, ...]


def stamp(files: Iterable[Path]) -> Stamp:
    def one(path: Path) -> tuple[int, int, int, int] | None:
        try:
            status = path.stat()
        except (OSError, ValueError):
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return tuple(map(one, files))


class ModelAssignment(Struct, frozen=True):
    config: ModelConfig
    threads: int
    # The worker loads the model again whenever this, or `threads`, changes.
    generation: int = 0
    repository_version: int | None = None


class FunctionAssignment(Struct, frozen=True):
    name: str
    spec: FunctionSpec
    # The module's source when it first loaded, if the module is a file beside the configuration.
    code: bytes | None = None
    generation: int = 0


class WorkerAssignment(Struct, frozen=True, tag=True):
    """All that a worker is to serve: some models, or one function. Later orders replace earlier ones."""

    name: str
    device: str
    threads: int
    # With no brokers, the worker only loads, reports and exits.
    brokers: list[str]
    credentials: Credentials | None = None
    models: dict[str, ModelAssignment] = field(default_factory=dict)
    function: FunctionAssignment | None = None
    # Passed on to the brokers, which show them in their status.
    reload_errors: dict[str, str] = field(default_factory=dict)
    # The supervisor also runs the broker, and tells the broker which generations are in service.
    is_local: bool = False
    # Load what is new, but serve as before until further orders.
    only_load: bool = False
    number: int = 0


class Quit(Struct, tag=True):
    """Tells the worker to finish the work that it holds, and exit."""

    # The broker has stopped, so only the executions under way are finished.
    at_once: bool


class Loaded(Struct, frozen=True):
    info: ModelInfo
    # The files that the model or function came from, and their stamp from before they were read.
    files: list[Path]
    stamp: Stamp
    code: bytes | None = None
    # The model accepted a generated sample input.
    has_run: bool = False


class Applied(Struct, tag=True):
    """What came of the orders with this number. A model that failed keeps its earlier version, if any."""

    number: int
    loaded: dict[str, Loaded]
    errors: dict[str, str]


class Health(Struct, frozen=True, tag=True):
    # Some broker may send the worker jobs.
    connected: bool = False
    # The worker's loop has not stood still for too long.
    alive: bool = True
    # An execution has passed its time limit, so the worker should be replaced.
    stuck: bool = False
    # The models whose present version does not fit a broker's pipeline, each with the fault.
    misfits: dict[str, str] = field(default_factory=dict)


class Fault(Struct, tag=True):
    """Why the process is about to exit. If the fault is `final`, a new process would fail too."""

    message: str
    final: bool = False


class Done(Struct, tag=True):
    """The worker's function has been closed, and only the interpreter's exit is left."""


WorkerReport = Done | Applied | Health | Fault


class Refusal(SetupError):
    """Every broker has refused this worker, so starting it again cannot help."""


def text_of(error: Exception) -> str:
    """The error's text as valid Unicode, which a report must be and a file's name need not be."""
    return str(error).encode(errors="backslashreplace").decode()


def fault_of(error: SetupError) -> Fault:
    return Fault(text_of(error), final=isinstance(error, Refusal))
