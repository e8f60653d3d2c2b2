"""The `inferlane` command. Each command imports what it needs, so that none pays for another's libraries."""

import errno
import io
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from inferlane_cli import options as o
from inferlane_cli.commands import gateway
from inferlane_cli.commands.bench.command import bench
from inferlane_cli.commands.optimize.command import optimize
from inferlane_cli.commands.services import broker, serve, worker
from inferlane_cli.output.logs import logs_are_json, set_up_logs
from inferlane_schemas.config.load import load_sources
from inferlane_schemas.errors import InferenceError, SetupError, printable
from inferlane_schemas.wire.images import Matrix, Range, RawFormat

app = typer.Typer(
    help="Serves ONNX models to streams of tensors over ZeroMQ. Start with `inferlane demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Format = Annotated[
    Literal["npz", "npy", "raw"], Option("--format", help="The kind of file that --output writes.")
]


def _print_version(asked: bool) -> None:
    if asked:
        from inferlane import __version__

        print(f"inferlane {__version__}")
        raise typer.Exit


@app.callback()
def common_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def demo() -> None:
    """Run everything at once, on the bundled digit model."""
    from inferlane_cli.commands.demo import run_demo

    run_demo()


app.command()(serve)
app.command()(broker)
app.command()(worker)
app.command()(gateway.gateway)


@app.command()
def send(
    model: Annotated[str, Argument(metavar="MODEL", help="The model's name: its file's stem.")],
    files: Annotated[
        list[str], Argument(metavar="FILE...", help="Files, folders, globs or numbered patterns.")
    ],
    connect: o.Connect = None,
    stream: Annotated[str | None, Option(metavar="NAME", help="Publish the results under this name.")] = None,
    top: o.Top = None,
    labels: o.Labels = None,
    output: o.Output = None,
    file_format: Format = "npz",
    json: o.Json = False,
    deadline_ms: Annotated[float | None, Option(min=0, metavar="MS", help="For each request.")] = None,
    shape: Annotated[
        str | None, Option(metavar="N,3,8", help="Of .bin and .raw files. Default: the model's.")
    ] = None,
    dtype: Annotated[
        str | None,
        Option(metavar="TYPE", help="Of .bin and .raw files. Other tensor files are converted to it."),
    ] = None,
    rows: Annotated[
        int | None, Option(min=1, metavar="N", help="Split tensors into requests of N rows.")
    ] = None,
    size: Annotated[str | None, Option(metavar="WxH", help="Of the frames in raw video.")] = None,
    pixel_format: Annotated[RawFormat | None, Option(help="Of raw video. Default: i420 for .yuv.")] = None,
    matrix: Annotated[Matrix, Option(help="Of raw video.")] = "bt601",
    levels: Annotated[Range, Option("--range", help="Of raw video.")] = "limited",
    key: o.Key = None,
    broker_key: o.BrokerKey = None,
) -> None:
    """Send files to a model, and print the results in order."""
    from inferlane.files import read_inputs
    from inferlane_cli.commands.connecting import connected, unwinding_on_signals
    from inferlane_cli.commands.send import model_inputs, parse_shape, parse_size, send_files
    from inferlane_cli.output.printing import Printer

    printer = Printer(top, labels, output, file_format, json)
    axes, frame_size = parse_shape(shape), parse_size(size)
    with unwinding_on_signals(), connected(connect, key, broker_key) as client:
        items = read_inputs(
            files,
            model_inputs(client, model),
            shape=axes,
            dtype=dtype,
            rows=rows,
            size=frame_size,
            pixel_format=pixel_format,
            matrix=matrix,
            range=levels,
        )
        send_files(client, model, items, stream, deadline_ms, printer)
    raise typer.Exit(1 if printer.failures else 0)


@app.command()
def consume(
    streams: Annotated[list[str], Argument(metavar="STREAM...")],
    connect: o.Connect = None,
    top: o.Top = None,
    labels: o.Labels = None,
    output: o.Output = None,
    file_format: Format = "npz",
    json: o.Json = False,
    from_seq: Annotated[
        int | None, Option(min=0, metavar="N", help="Start here, not at the present.")
    ] = None,
    lossless: Annotated[
        bool, Option("--lossless", help="Slow the producer rather than miss results.")
    ] = False,
    follow: Annotated[bool, Option("--follow", help="Stay for later producers after a stream ends.")] = False,
    key: o.Key = None,
    broker_key: o.BrokerKey = None,
) -> None:
    """Print the results of named streams, until they end."""
    from inferlane_cli.commands.connecting import connected, unwinding_on_signals
    from inferlane_cli.commands.consume import consume_streams
    from inferlane_cli.output.printing import Printer

    printer = Printer(top, labels, output, file_format, json)
    with unwinding_on_signals(), connected(connect, key, broker_key) as client:
        consume_streams(client, streams, from_seq, lossless, follow, printer)


@app.command()
def status(
    connect: o.Connect = None,
    json: o.Json = False,
    watch: Annotated[bool, Option("--watch", help="Show rates, lag and load, every second.")] = False,
    key: o.Key = None,
    broker_key: o.BrokerKey = None,
) -> None:
    """Show a running service's models, workers and streams."""
    from inferlane_cli.commands.connecting import connected
    from inferlane_cli.commands.status import show_status

    with connected(connect, key, broker_key) as client:
        show_status(client, json, watch)


@app.command()
def check(
    sources: o.Sources,
    device: Annotated[str | None, Option(metavar="D", help=o.DEVICE_HELP)] = None,
    json: o.Json = False,
    graph: Annotated[bool, Option("--graph", help="Print each pipeline as a Mermaid flowchart.")] = False,
) -> None:
    """Load models without serving them: their inputs, outputs, and whether they batch."""
    from inferlane_cli.commands.check import check_models

    raise typer.Exit(0 if check_models(load_sources(sources), device, json, graph) else 1)


app.command()(bench)
app.command()(optimize)


@app.command()
def keygen(
    names: Annotated[
        list[str], Argument(metavar="NAME...", help="For example: broker clients/door workers/gpu1")
    ],
    output: Annotated[Path, Option(metavar="DIR", help="Where the keys go.")] = Path(),
) -> None:
    """Make CURVE key pairs: NAME.key to hand out, and NAME.key_secret to keep."""
    from inferlane_transport.keys import generate

    for name in names:
        public, secret = generate((output / name).parent, (output / name).name)
        print(printable(f"public {public}  secret {secret}"))


@app.command()
def install_runtime(
    kind: Annotated[str, Argument(metavar="cuda|openvino")],
    requirement: Annotated[
        str | None, Option(metavar="SPEC", help="Another version, or a wheel's path.")
    ] = None,
) -> None:
    """Install onnxruntime for another device, beside the CPU one."""
    from inferlane_worker.devices.runtimes import install

    print(f"installed in {install(kind, requirement)}")


def _run() -> None:
    """Run the command. A full disk is the user's to mend, so it ends with one line like any other fault."""
    try:
        try:
            app(prog_name="inferlane")
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE):
            raise
        # Python flushes standard output again as it exits, and would report the same fault.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if error.errno == errno.EPIPE:
            sys.exit(1)
        raise SetupError(f"cannot write {error.filename or 'the output'}: {error.strerror}") from None


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    set_up_logs("inferlane", logging.WARNING)
    try:
        _run()
    except (SetupError, InferenceError) as error:
        if not logs_are_json():
            sys.exit(f"error: {error}")
        logging.getLogger("inferlane").critical("%s", error)
        sys.exit(1)
