"""The flags of `inferlane send`."""

from pathlib import Path
from typing import Annotated, Any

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
    output: Annotated[
        str | None,
        Option(metavar="PATH", help="A .jsonl or .parquet table, or a folder with a file for each result."),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Send only what the table still lacks.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the table, finished or not.")] = False,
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
    column: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A column of .csv or .jsonl to send; may be repeated, in order."),
    ] = None,
    id_column: Annotated[str | None, Option(metavar="NAME", help="The column with each row's id.")] = None,
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether a .csv has a header, if that is unclear.")
    ] = None,
    quotes: Annotated[
        bool | None, Option("--quotes/--no-quotes", help="Whether cells are quoted, if that is unclear.")
    ] = None,
    decimal: Annotated[
        str | None, Option(metavar=".|,", help="The decimal mark, if that is unclear.")
    ] = None,
    encoding: Annotated[str, Option(metavar="NAME", help="Of .txt, .csv and .jsonl files.")] = "utf-8",
    query: Annotated[str | None, Option(metavar="TEXT", help="What a cross-encoder scores against.")] = None,
    prompt: Annotated[str | None, Option(metavar="NAME", help="One of a text model's prompts.")] = None,
    truncate: Annotated[bool, Option("--truncate", help="Cut texts to the model's token limit.")] = False,
    key: o.Key = None,
    broker_key: o.BrokerKey = None,
) -> None:
    """Send files to a model, and print the results in order, or write them as one table."""
    from contextlib import ExitStack

    import msgspec

    from inferlane.files import read_inputs
    from inferlane_cli.commands._shared.connecting import connected, unwinding_on_signals, wait_for_model
    from inferlane_cli.commands.send.detecting import check_flags, request_for
    from inferlane_cli.commands.send.drawing import drawable, drawing
    from inferlane_cli.commands.send.first_row import readable
    from inferlane_cli.commands.send.identity import identity_of
    from inferlane_cli.commands.send.input_files import InputFiles
    from inferlane_cli.commands.send.job import Job, finishing, table_for
    from inferlane_cli.commands.send.sending import (
        check_spelling,
        parse_shape,
        parse_size,
        prepare_names,
        request_limit,
        send_files,
        with_secrets,
    )
    from inferlane_cli.commands.send.text_flags import seen_by_rows, text_constants
    from inferlane_cli.output.printing import Printer
    from inferlane_cli.output.table.paths import check_suffix, is_table, own_files
    from inferlane_schemas.wire.model_info import ModelInfo

    files = with_secrets(model, files)
    check_flags(detect, kind, min_score, draw)
    check_spelling(decimal, encoding)
    if output is not None:
        check_suffix(output)
    to_table = output is not None and is_table(output)
    folder = None if output is None or to_table else Path(output)
    printer = Printer(top, labels, folder, file_format, json, detect, quiet=to_table)
    # Each of these is a keyword of `read_inputs`, and a flag that `--resume` compares.
    reading: dict[str, Any] = {
        "shape": parse_shape(shape),
        "dtype": dtype,
        "rows": rows,
        "size": parse_size(size),
        "pixel_format": pixel_format,
        "matrix": matrix,
        "range": levels,
        "sample_rate": sample_rate,
        "chunk": chunk,
        "id_column": id_column,
        "header": header,
        "quotes": quotes,
        "decimal": decimal,
        "encoding": encoding,
    }
    flags = {f"--{name.replace('_', '-')}": value for name, value in reading.items()} | {
        "--column": column or None,
        "--top": top,
        "--detect": detect or None,
        "--kind": kind,
        "--min-score": min_score,
        "--labels": labels,
        "--query": query,
        "--prompt": prompt,
        "--truncate": truncate or None,
    }
    rows_first = bool(column or id_column or truncate) or query is not None or prompt is not None
    own = own_files(Path(output)) if output and to_table else []
    inputs = InputFiles(files, bool(sample_rate or chunk), rows_first, own)
    with (
        unwinding_on_signals(),
        table_for(output, inputs, resume, overwrite, draw) as table,
        connected(connect, key, broker_key) as client,
        drawing(draw, inputs) as canvas,
        ExitStack() as stack,
    ):
        described = wait_for_model(client, model)
        info = msgspec.convert(described, ModelInfo)
        for_rows = seen_by_rows(info, inputs)
        boxes = request_for(info, kind, min_score) if detect else None
        prepare_names(client, info, boxes, printer)
        items = read_inputs(
            files,
            described["inputs"],
            max_bytes=request_limit(client, chunk),
            row_inputs=msgspec.to_builtins(for_rows.inputs),
            columns=column or (),
            constants=text_constants(for_rows, query, prompt, truncate),
            exclude=own,
            **reading,
        )
        sent = drawable(items, canvas) if canvas else items
        if table:
            if not table.resumes:
                sent = stack.enter_context(readable(sent, inputs))
            table.begin(identity_of(info, flags, inputs))
            stack.enter_context(finishing(table))
        if not (table and table.finished):
            job = Job(table, for_rows, id_column is not None) if table else None
            send_files(client, model, info, sent, stream, deadline_ms, boxes, printer, canvas, job)
    raise Exit(1 if (table.totals[1] if table else printer.failures) else 0)
