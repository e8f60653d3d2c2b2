"""`inferlane status`: shows a service once, as a live view, or as JSON."""

import json
import time
from typing import Annotated

from typer import Option

from inferlane_cli import options as o


def status(
    connect: o.Connect = None,
    as_json: o.Json = False,
    watch: Annotated[bool, Option("--watch", help="Show rates, lag and load, every second.")] = False,
    key: o.Key = None,
    broker_key: o.BrokerKey = None,
) -> None:
    """Show a running service's models, workers and streams."""
    from inferlane_cli.commands._shared.connecting import connected
    from inferlane_cli.output.input_errors import input_errors
    from inferlane_cli.output.status_tables import print_status
    from inferlane_cli.output.watching import REFRESH_S, watch_status

    with connected(connect, key, broker_key) as client:
        if as_json:
            print(json.dumps(client.status()), flush=True)
            while watch:
                time.sleep(REFRESH_S)
                print(json.dumps(client.status()), flush=True)
        elif watch:
            watch_status(client)
        else:
            now = client.status()
            print_status(now, input_errors(client, now))
