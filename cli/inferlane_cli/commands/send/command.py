"""The flags of `inferlane send`."""

from typing import Annotated

from typer import Argument, Exit, Option

from inferlane_cli import options as o
from inferlane_schemas.wire.images import Matrix, Range, RawFormat


def send(
    model: Annotated[str, Argument(metavar="MODEL", help="The model's name: its file's stem.")],
    files: Annotated[
        list[str],
        Argument(
            metavar="FILE...", help="Files, folders, globs, numbered patterns, a video's URL, or - for stdin."
        ),
    ],
    connect: o.Connect = None,
    stream: Annotated[str | None, Option(metavar="NAME", help="Publish the results under this name.")] = None,
    top: o.Top = None,
    labels: o.Labels = None,
    output: o.Output = None,
    file_format: o.Format = "npz",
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
    sample_rate: Annotated[
        int | None,
        Option(min=1000, max=768_000, metavar="HZ", help="Resample audio to this. Default: the file's own."),
    ] = None,
    chunk: Annotated[
        int | None, Option(min=1, metavar="N", help="Split audio into requests of N samples.")
    ] = None,
    key: o.Key = None,
    broker_key: o.BrokerKey = None,
) -> None:
    """Send files to a model, and print the results in order."""
    from inferlane.files import read_inputs
    from inferlane_cli.commands._shared.connecting import connected, unwinding_on_signals, wait_for_model
    from inferlane_cli.commands.send.sending import (
        parse_shape,
        parse_size,
        request_limit,
        send_files,
        with_secrets,
    )
    from inferlane_cli.output.printing import Printer

    files = with_secrets(model, files)
    printer = Printer(top, labels, output, file_format, json)
    axes, frame_size = parse_shape(shape), parse_size(size)
    with unwinding_on_signals(), connected(connect, key, broker_key) as client:
        info = wait_for_model(client, model)
        items = read_inputs(
            files,
            info["inputs"],
            shape=axes,
            dtype=dtype,
            rows=rows,
            size=frame_size,
            pixel_format=pixel_format,
            matrix=matrix,
            range=levels,
            sample_rate=sample_rate,
            chunk=chunk,
            max_bytes=request_limit(client, chunk),
        )
        send_files(client, model, info, items, stream, deadline_ms, printer)
    raise Exit(1 if printer.failures else 0)
