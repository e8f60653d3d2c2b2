"""A producer and a consumer for `test_hosts.py`. Each checks what it gets, and prints how far it is.

python users.py produce|consume ENDPOINT KEY_FOLDER STREAM...
"""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from inferlane import Client

role, endpoint, keys, *names = sys.argv[1:]
finish = threading.Event()
counts = {name: {"sent": 0, "ok": 0, "missed": 0, "wrong": 0} for name in names}


def send(name, stream):
    with stream:
        while not finish.wait(0.02):
            stream.send(np.full((1, 3), counts[name]["sent"], np.float32))
            counts[name]["sent"] += 1


def read(name, results):
    for seq, result in enumerate(results):
        right = not result.error and result.outputs["y"].tolist() == [[2 * seq + 1] * 3]
        counts[name][
            "wrong" if result.seq != seq or not (right or result.missed) else "ok" if right else "missed"
        ] += 1


with (
    Client(
        endpoint, secret_key=Path(keys, "client.key_secret"), broker_key=Path(keys, "broker.key")
    ) as client,
    ThreadPoolExecutor(2 * len(names)) as pool,
):
    client.wait_ready("affine", 90)
    if role == "produce":
        streams = {name: client.stream("affine", name) for name in names}
        jobs = [pool.submit(send, *pair) for pair in streams.items()]
        jobs += (pool.submit(read, name, stream.results()) for name, stream in streams.items())
    else:
        jobs = [pool.submit(read, name, client.subscribe(name, lossless=True)) for name in names]
    print(json.dumps(counts))
    # Each line asks for a report.
    for _ in sys.stdin:
        print(json.dumps(counts))
    finish.set()
    for job in jobs:
        job.result()
print(json.dumps(counts))
