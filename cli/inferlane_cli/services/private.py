"""The process behind `demo` and `bench`: `serve` on one private socket, whatever the configuration binds."""

import json
import sys
from pathlib import Path

from inferlane_cli.output.logs import set_up_logs
from inferlane_cli.services.serve import run_service
from inferlane_schemas.config.load import Reading, read_sources
from inferlane_schemas.config.tables import GatewayConfig, Precision
from inferlane_schemas.errors import SetupError


def serve(
    source: str,
    endpoint: str,
    devices: list[str],
    workers: int | None,
    precision: Precision | None,
    fault_file: str,
) -> None:
    set_up_logs("serve")

    def read() -> Reading:
        config = (reading := read_sources([Path(source)])).config
        config.gateway, config.security = GatewayConfig(), None
        config.set_precision(precision)
        config.sources, config.sinks = {}, {}
        config.broker.bind, config.broker.worker_bind, config.broker.metrics = endpoint, None, "127.0.0.1:0"
        return reading

    try:
        run_service(read, read(), devices, workers, insecure=False, stop_on_eof=True)
    except SetupError as error:
        Path(fault_file).write_text(str(error), errors="backslashreplace")
        sys.exit(1)


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
