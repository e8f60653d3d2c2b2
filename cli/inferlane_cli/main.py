"""The `inferlane` command: registers the subcommands, and turns their errors into one line each."""

import errno
import io
import logging
import os
import sys
from typing import Annotated

import typer
from typer import Option

from inferlane_cli.commands.bench.command import bench
from inferlane_cli.commands.broker import broker
from inferlane_cli.commands.check.command import check
from inferlane_cli.commands.consume import consume
from inferlane_cli.commands.demo.command import demo
from inferlane_cli.commands.gateway import gateway
from inferlane_cli.commands.install_runtime import install_runtime
from inferlane_cli.commands.keygen import keygen
from inferlane_cli.commands.optimize.command import optimize
from inferlane_cli.commands.send.command import send
from inferlane_cli.commands.serve import serve
from inferlane_cli.commands.status import status
from inferlane_cli.commands.worker import worker
from inferlane_cli.output.logs import logs_are_json, set_up_logs
from inferlane_schemas.errors import InferenceError, SetupError

app = typer.Typer(
    help="Serves ONNX models to streams of tensors over ZeroMQ. Start with `inferlane demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_SERVICES = (demo, serve, broker, worker, gateway)
_TOOLS = (send, consume, status, check, bench, optimize, keygen, install_runtime)
for command in (*_SERVICES, *_TOOLS):
    app.command()(command)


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


def _run() -> None:
    """Run the command. A full disk becomes a SetupError, and a closed pipe ends it quietly."""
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
