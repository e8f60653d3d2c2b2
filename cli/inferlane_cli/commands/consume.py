"""`inferlane consume`: several subscriptions, each in its own order, to one output."""

import queue
import sys
import threading
from collections.abc import Sequence

from inferlane import Client, Result, Subscription
from inferlane_cli.output.printing import Printer
from inferlane_schemas.errors import quoted

Arrival = Result | Exception | None


def consume_streams(
    client: Client, names: Sequence[str], from_seq: int | None, lossless: bool, follow: bool, printer: Printer
) -> None:
    names = list(dict.fromkeys(names))
    printer.names.ask(client)
    arrivals = queue.Queue[Arrival](16)
    for name in names:
        subscription = client.subscribe(name, from_seq=from_seq, lossless=lossless, follow=follow)
        threading.Thread(target=_forward, args=(subscription, arrivals), daemon=True).start()
    print(f"subscribed to {', '.join(map(quoted, names))}", file=sys.stderr, flush=True)
    for _ in names:
        while result := arrivals.get():
            if isinstance(result, Exception):
                raise result
            printer.show(result, None, f"{result.stream}-{result.epoch}-{result.seq:06d}")


def _forward(subscription: Subscription, arrivals: queue.Queue[Arrival]) -> None:
    try:
        for result in subscription:
            arrivals.put(result)
        arrivals.put(None)
    except Exception as fault:
        arrivals.put(fault)
