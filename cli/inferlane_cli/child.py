"""A worker started by `serve`. Its orders are the first line of its standard input.

The end of that input means that `serve` is gone, however it died.
"""

import os
import shutil
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import msgspec

from inferlane_cli.logs import set_up_logs
from inferlane_cli.sizing import WorkerPlan
from inferlane_schemas.errors import SetupError
from inferlane_worker.devices import prepare_process


@dataclass
class Orders:
    plan: WorkerPlan
    endpoint: str
    # Private to this `serve`. A worker that cannot start leaves the reason there, in a file of its name.
    folder: Path
    log_level: int


def _exit_with_parent(folder: Path) -> None:
    while os.read(0, 4096):
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if not (line := sys.stdin.buffer.readline()):
        return
    orders = msgspec.json.decode(
        line, type=Orders, dec_hook=lambda _, raw: Path(os.fsdecode(bytes.fromhex(raw)))
    )
    plan = orders.plan
    threading.Thread(target=_exit_with_parent, args=(orders.folder,), daemon=True).start()
    set_up_logs(plan.name, orders.log_level)
    try:
        prepare_process(plan.device)
        from inferlane_worker.process import run_worker

        run_worker(plan.name, plan.models, plan.device, plan.threads, orders.endpoint, None)
    except SetupError as error:
        (orders.folder / plan.name).write_text(str(error), encoding="utf-8", errors="backslashreplace")
        sys.exit(1)


def encode(orders: Orders) -> bytes:
    # Paths go as bytes, since a file's name need not be valid Unicode.
    return msgspec.json.encode(orders, enc_hook=lambda path: os.fsencode(path).hex()) + b"\n"


if __name__ == "__main__":
    main()
