"""`inferlane worker`: the flags. The process is in `services/worker.py`."""

from typing import Annotated

from typer import Option

from inferlane_cli import options as o
from inferlane_cli.commands._shared import text_flags
from inferlane_cli.output.logs import set_up_logs
from inferlane_schemas.config.load import Reading, read_sources
from inferlane_schemas.config.tables import WORKER_ENDPOINT


def worker(
    sources: o.Sources,
    broker: Annotated[
        list[str] | None,
        Option(
            metavar="EP",
            help=f"A broker's endpoint for workers; may be repeated. Default: {WORKER_ENDPOINT}.",
        ),
    ] = None,
    device: o.Device = None,
    threads: Annotated[
        int | None, Option(min=1, max=4096, metavar="N", help="Default: all usable CPUs.")
    ] = None,
    health: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Serve /healthz and /readyz here.")
    ] = None,
    precision: o.Precision = None,
    pooling: text_flags.Pooling = None,
    normalize: text_flags.Normalize = False,
    key: o.Key = None,
    broker_key: o.BrokerKey = None,
    log_json: o.LogJson = False,
) -> None:
    """Run one worker, for a broker that runs elsewhere."""
    from inferlane_cli.reloading.rollout import Brokers
    from inferlane_cli.services.worker import WorkerService
    from inferlane_transport.addresses import check_endpoint
    from inferlane_transport.keys import read_credentials

    def read() -> Reading:
        text_flags.set_pooling((reading := read_sources(sources)).config, pooling, normalize)
        reading.config.set_precision(precision)
        return reading

    set_up_logs("worker", as_json=log_json)
    endpoints = broker or [WORKER_ENDPOINT]
    for endpoint in endpoints:
        check_endpoint(endpoint)
    brokers = Brokers(endpoints, read_credentials(key, broker_key))
    WorkerService(read, brokers, device, threads).run(health)
