"""`inferlane serve`: the flags. The process is in `services/serve.py`."""

from typing import Annotated

from typer import Option

from inferlane_cli import options as o
from inferlane_cli.commands import gateway
from inferlane_cli.commands._shared import text_flags
from inferlane_cli.output.logs import set_up_logs
from inferlane_schemas.config.load import Reading, read_sources


def serve(
    sources: o.Sources,
    bind: o.Bind = None,
    worker_bind: Annotated[
        str | None, Option(metavar="EP", help="Also take workers from elsewhere here.")
    ] = None,
    metrics: o.Metrics = None,
    workers: Annotated[
        int | None,
        Option(min=1, max=1024, metavar="N", help="Workers for each device. Default: by the usable CPUs."),
    ] = None,
    device: Annotated[list[str] | None, Option(metavar="D", help=o.DEVICE_HELP + " May be repeated.")] = None,
    precision: o.Precision = None,
    pooling: text_flags.Pooling = None,
    normalize: text_flags.Normalize = False,
    http: gateway.Http = None,
    grpc: gateway.Grpc = None,
    frigate: gateway.Frigate = None,
    imagezmq: gateway.ImageZmq = None,
    insecure: o.Insecure = False,
    log_json: o.LogJson = False,
    stop_on_eof: Annotated[bool, Option("--stop-on-eof", hidden=True)] = False,
) -> None:
    """Run a broker and supervised workers. Ctrl-C finishes what is pending, then stops."""
    from inferlane_cli.services.serve import run_service

    def read() -> Reading:
        config = (reading := read_sources(sources)).config
        text_flags.set_pooling(config, pooling, normalize)
        config.set_precision(precision)
        config.broker = o.with_flags(config.broker, bind=bind, worker_bind=worker_bind, metrics=metrics)
        config.gateway = o.with_flags(
            config.gateway, http=http, grpc=grpc, frigate=frigate, imagezmq=imagezmq
        )
        return reading

    set_up_logs("serve", as_json=log_json)
    first = read()
    gateway.check_extra(first.config.gateway)
    run_service(read, first, device or [], workers, insecure, stop_on_eof)
