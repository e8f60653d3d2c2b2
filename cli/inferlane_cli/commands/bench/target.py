"""The service under load: one that is already running, or a private one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferlane import Client, InferenceError
from inferlane_cli.commands._shared.connecting import connected, wait_for_model
from inferlane_cli.commands._shared.model_choice import choose
from inferlane_cli.commands._shared.private_service import private_service
from inferlane_cli.supervisor.sizing import definitions_in, worker_specs
from inferlane_schemas.config.hub import is_on_hub
from inferlane_schemas.config.load import load_sources
from inferlane_schemas.errors import UNAVAILABLE, SetupError, printable, quoted
from inferlane_worker.devices.names import usable_cpus


@dataclass(frozen=True)
class Target:
    client: Client
    model: str

    def status(self) -> dict[str, Any]:
        """The model's status. Raises if it is not served, since missed deadlines would look like slowness."""
        for entry in self.client.status()["models"]:
            if entry["name"] == self.model and entry["ready"]:
                return dict(entry)
        raise InferenceError(UNAVAILABLE, f"{quoted(self.model)} is no longer served; see the service's log")

    def workers(self) -> int:
        """The model's workers. A pipeline has none of its own, so all the service's workers are counted."""
        return int(self.status()["workers"]) or len({w["pid"] for w in self.client.status()["workers"]})


@contextmanager
def running_target(
    model: str, endpoints: list[str], key: Path | None, broker_key: Path | None
) -> Iterator[Target]:
    with connected(endpoints, key, broker_key) as client:
        wait_for_model(client, model)
        yield Target(client, model)


@contextmanager
def private_target(
    source: Path, name: str | None, devices: list[str], workers: int | None, precision: str | None
) -> Iterator[Target]:
    if not (source.suffix or source.exists() or is_on_hub(source)):
        raise SetupError(
            printable(f"{source} is not a file; for a model that is being served, add --connect")
        )
    config = load_sources([source])
    model = choose([*config.models, *config.pipelines], name)
    processes = len(worker_specs(definitions_in(config), devices, workers, usable_cpus()))
    with private_service(source, model, devices, workers, processes, precision) as (_, client):
        yield Target(client, model)
