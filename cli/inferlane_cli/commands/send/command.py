"""The flags of `inferlane send`."""

from typing import Annotated

from typer import Argument, Exit, Option

from inferlane_cli import options as o
from inferlane_schemas.wire.detection import Kind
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
    detect: o.Detections = False,
    kind: Annotated[Kind | None, Option(help="Of detector, if the model's files do not say.")] = None,
    min_score: Annotated[
        float | None, o.number("S", 0, 1, "The lowest score of a box. Default: the model's, or 0.25.")
    ] = None,
    draw: Annotated[
        str | None, Option(metavar="PATH", help="Draw the boxes in a picture, a folder of them, or a video.")
    ] = None,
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
    import msgspec

    from inferlane.files import read_inputs
    from inferlane_cli.commands._shared.connecting import connected, unwinding_on_signals, wait_for_model
    from inferlane_cli.commands.send.detecting import check_flags, request_for
    from inferlane_cli.commands.send.drawing import drawable, drawing
    from inferlane_cli.commands.send.sending import (
        parse_shape,
        parse_size,
        request_limit,
        send_files,
        with_secrets,
    )
    from inferlane_cli.output.printing import Printer
    from inferlane_schemas.wire.model_info import ModelInfo

    files = with_secrets(model, files)
    check_flags(detect, kind, min_score, draw)
    printer = Printer(top, labels, output, file_format, json, detect)
    axes, frame_size = parse_shape(shape), parse_size(size)
    with (
        unwinding_on_signals(),
        connected(connect, key, broker_key) as client,
        drawing(draw, files) as canvas,
    ):
        described = wait_for_model(client, model)
        info = msgspec.convert(described, ModelInfo)
        boxes = request_for(info, kind, min_score) if detect else None
        items = read_inputs(
            files,
            described["inputs"],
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
        sent = drawable(items, canvas) if canvas else items
        send_files(client, model, info, sent, stream, deadline_ms, boxes, printer, canvas)
    raise Exit(1 if printer.failures else 0)
