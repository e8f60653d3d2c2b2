"""`inferlane consume`: prints several subscriptions to one output, each in its own order."""

import queue
import sys
import threading
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from inferlane_cli import options as o
from inferlane_schemas.errors import quoted


def consume(
    streams: Annotated[list[str], Argument(metavar="STREAM...")],
    connect: o.Connect = None,
    top: o.Top = None,
    detect: o.Detections = False,
    labels: o.Labels = None,
    output: Annotated[
        Path | None, Option(metavar="DIR", help="Write each result's outputs to a file here.")
    ] = None,
    file_format: o.Format = "npz",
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
    from inferlane import Result, Subscription
    from inferlane_cli.commands._shared.connecting import connected, unwinding_on_signals
    from inferlane_cli.output.printing import Printer

    printer, names = Printer(top, labels, output, file_format, json, detect), list(dict.fromkeys(streams))
    # None marks the end of one stream.
    arrivals = queue.Queue[Result | Exception | None](16)

    def forward(subscription: Subscription) -> None:
        try:
            for result in subscription:
                arrivals.put(result)
            arrivals.put(None)
        except Exception as fault:
            arrivals.put(fault)

    with unwinding_on_signals(), connected(connect, key, broker_key) as client:
        printer.names.use_client(client)
        for name in names:
            subscription = client.subscribe(name, from_seq=from_seq, lossless=lossless, follow=follow)
            threading.Thread(target=forward, args=(subscription,), daemon=True).start()
        print(f"subscribed to {', '.join(map(quoted, names))}", file=sys.stderr, flush=True)
        for _ in names:
            while result := arrivals.get():
                if isinstance(result, Exception):
                    raise result
                printer.show(result, None, f"{result.stream}-{result.epoch}-{result.seq:06d}")
