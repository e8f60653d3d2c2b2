"""A worker or the gateway, started by `serve`. Its orders are the first line of its standard input.

The end of that input means that `serve` is gone, however it died.
"""

import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import msgspec

from inferlane_cli.logs import set_up_logs
from inferlane_cli.sizing import WorkerPlan
from inferlane_schemas.errors import SetupError
from inferlane_schemas.gateway_config import GatewayConfig
from inferlane_worker.devices import prepare_process

GATEWAY = "gateway"
# The file in which the gateway leaves its addresses, and the signal by which it asks `serve` to look.
LISTENING = "gateway.json"
NEWS = signal.SIGUSR1


class _Orders(msgspec.Struct, tag=True):
    name: str
    endpoint: str
    # Private to this `serve`. A child that cannot start leaves the reason there, in a file of its name.
    folder: Path
    log_level: int
    log_json: bool


class WorkerOrders(_Orders):
    plan: WorkerPlan


class GatewayOrders(_Orders):
    settings: GatewayConfig
    insecure: bool
    # Where uploaded models run.
    device: str
    parent: int


Orders = WorkerOrders | GatewayOrders


def _exit_with_parent(folder: Path) -> None:
    while os.read(0, 4096):
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _obey(orders: Orders) -> None:
    if isinstance(orders, GatewayOrders):
        from inferlane_cli.gateway_child import run

        run(orders)
    else:
        plan = orders.plan
        prepare_process(plan.device)
        from inferlane_worker.process import run_worker

        run_worker(plan.name, plan.models, plan.device, plan.threads, orders.endpoint, None, plan.functions)


def main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if not (line := sys.stdin.buffer.readline()):
        return
    orders: Orders = msgspec.json.decode(
        line, type=Orders, dec_hook=lambda _, raw: Path(os.fsdecode(bytes.fromhex(raw)))
    )
    threading.Thread(target=_exit_with_parent, args=(orders.folder,), daemon=True).start()
    set_up_logs(orders.name, orders.log_level, orders.log_json)
    try:
        _obey(orders)
    except SetupError as error:
        (orders.folder / orders.name).write_text(str(error), encoding="utf-8", errors="backslashreplace")
        sys.exit(1)


def encode(orders: Orders) -> bytes:
    # Paths go as bytes, since a file's name need not be valid Unicode.
    return msgspec.json.encode(orders, enc_hook=lambda path: os.fsencode(path).hex()) + b"\n"


if __name__ == "__main__":
    main()
