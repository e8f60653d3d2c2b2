"""The service that takes the load: one that is running, or a private one."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferlane import Client, InferenceError
from inferlane_cli.commands.connecting import connected
from inferlane_cli.commands.model_choice import choose
from inferlane_cli.commands.send import model_inputs
from inferlane_cli.supervisor.private_folder import PrivateFolder
from inferlane_cli.supervisor.sizing import definitions_in, worker_specs
from inferlane_schemas.config.load import load_sources
from inferlane_schemas.errors import UNAVAILABLE, SetupError, printable, quoted
from inferlane_worker.devices.names import usable_cpus


@dataclass(frozen=True)
class Target:
    client: Client
    model: str

    def status(self) -> dict[str, Any]:
        """The model's entry. Raises if it is not served, which deadlines would pass off as slowness."""
        for entry in self.client.status()["models"]:
            if entry["name"] == self.model and entry["ready"]:
                return dict(entry)
        raise InferenceError(UNAVAILABLE, f"{quoted(self.model)} is no longer served; see the service's log")

    def workers(self) -> int:
        """A pipeline has none of its own, so all the service's are counted."""
        return int(self.status()["workers"]) or len({w["pid"] for w in self.client.status()["workers"]})


@contextmanager
def running_service(
    model: str, endpoints: list[str], key: Path | None, broker_key: Path | None
) -> Iterator[Target]:
    with connected(endpoints, key, broker_key) as client:
        model_inputs(client, model)
        yield Target(client, model)


@contextmanager
def private_service(
    source: Path, name: str | None, devices: list[str], workers: int | None
) -> Iterator[Target]:
    if not source.suffix and not source.exists():
        raise SetupError(
            printable(f"{source} is not a file; for a model that is being served, add --connect")
        )
    config = load_sources([source])
    model = choose([*config.models, *config.pipelines], name)
    expected = len(worker_specs(definitions_in(config), devices, workers, usable_cpus()))
    with PrivateFolder.for_sockets() as folder, (folder.path / "log").open("w") as log:
        endpoint, fault = f"ipc://{folder.path}/clients", folder.path / "fault"
        arguments = json.dumps([str(source), endpoint, devices, workers, str(fault)])
        command = [sys.executable, "-P", "-m", "inferlane_cli.commands.bench.private", arguments]
        # It stops when its standard input closes, so it cannot outlive this process.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log) as service:
            client = Client(endpoint)
            try:
                while not _is_ready(client, model, expected):
                    if service.poll() is not None:
                        raise SetupError(
                            fault.read_text()
                            if fault.exists()
                            else f"the service did not start:\n{Path(log.name).read_text(errors='replace')}"
                        )
                    time.sleep(0.02)
                yield Target(client, model)
            finally:
                client.close(timeout_s=0)


def _is_ready(client: Client, model: str, workers: int) -> bool:
    with suppress(InferenceError):
        status = client.status(timeout_s=0.2)
        joined = len({worker["pid"] for worker in status["workers"]}) >= workers
        return joined and any(entry["name"] == model and entry["ready"] for entry in status["models"])
    return False
