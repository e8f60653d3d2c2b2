"""Starts a service that only this command can reach, for `demo` and `bench`."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from inferlane import Client, InferenceError
from inferlane_cli.supervisor.private_folder import PrivateFolder
from inferlane_schemas.errors import SetupError


@contextmanager
def private_service(
    source: Path,
    model: str,
    devices: list[str],
    workers: int | None,
    processes: int,
    precision: str | None = None,
) -> Iterator[tuple[str, Client]]:
    """Gives the endpoint and a client, once `model` is ready and that many worker `processes` have joined."""
    with PrivateFolder.for_sockets() as folder, (folder.path / "log").open("w") as log:
        endpoint, fault = f"ipc://{folder.path}/clients", folder.path / "fault"
        arguments = json.dumps([str(source), endpoint, devices, workers, precision, str(fault)])
        command = [sys.executable, "-P", "-m", "inferlane_cli.services.private", arguments]
        # The service stops when its standard input closes, so it cannot outlive this process.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log) as service:
            client = Client(endpoint)
            try:
                while not _is_ready(client, model, processes):
                    if service.poll() is not None:
                        if fault.exists():
                            raise SetupError(fault.read_text())
                        output = Path(log.name).read_text(errors="replace")
                        raise SetupError(f"the service did not start:\n{output}")
                    time.sleep(0.02)
                yield endpoint, client
            finally:
                client.close(timeout_s=0)


def _is_ready(client: Client, model: str, processes: int) -> bool:
    with suppress(InferenceError):
        status = client.status(timeout_s=0.2)
        joined = len({worker["pid"] for worker in status["workers"]}) >= processes
        return joined and any(entry["name"] == model and entry["ready"] for entry in status["models"])
    return False
