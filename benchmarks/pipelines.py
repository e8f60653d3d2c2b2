"""What pipelines cost: OCR against a plain script, the time that a node adds, and memory under failures."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.common import compare, median_seconds, rate, serving
from inferlane_worker.devices.names import usable_cpus
from tests.support.models import echo
from tests.support.pipeline_rig import pipeline, step
from tests.support.service import codes, memory_mb, serve

PAGES = 6
NODES = 5
ROUNDS = 10
ROUND_REQUESTS = 10_000
ROW = np.ones((1, 8), np.float32)


def ocr():
    # Imported after `benchmarks.common`, which turns onnxruntime's telemetry off.
    from tests.support import plain_ocr

    page, cores = plain_ocr.fetch_page(), usable_cpus()
    wide, narrow = plain_ocr.reader(cores), plain_ocr.reader(1)
    expected = wide(page)
    with (
        serve(plain_ocr.FOLDER / "service.toml", workers=None) as service,
        service.client() as client,
        ThreadPoolExecutor(cores) as pool,
    ):

        def piped():
            results = client.map("ocr", [page] * PAGES)
            assert [plain_ocr.lines_of(result.outputs) for result in results] == [expected] * PAGES
            return PAGES

        piped()
        for title, plain in {
            f"a plain script on {cores} threads": lambda: len([wide(page) for _ in range(PAGES)]),
            f"{cores} pages at once in one process": lambda: len(list(pool.map(narrow, [page] * PAGES))),
        }.items():
            compare(
                f"OCR with {PAGES} pages in flight, against {title}",
                "pages/s",
                lambda: rate(piped, 1),
                lambda plain=plain: rate(plain, 1),
                turns=3,
            )


def chain(length, node):
    return pipeline({f"n{i}": node | {"inputs": [f"n{i - 1}" if i else "x"]} for i in range(length)})


def latency():
    # Scattering by key keeps the models from running as one chain.
    kinds = {"model": {"model": "echo", "scatter": "key"}, "function": step("same")}
    pipelines = {f"{kind}{n}": chain(n, node) for kind, node in kinds.items() for n in (1, 1 + NODES)}
    with serving({"echo": echo()}, pipelines=pipelines) as service, service.client() as client:

        def lone_ms(name):
            return 1000 * median_seconds(lambda: client.infer(name, ROW), 200)

        for kind in kinds:
            compare(
                f"one more {kind} node, against a lone request's round trip",
                "ms",
                lambda kind=kind: (lone_ms(f"{kind}{1 + NODES}") - lone_ms(f"{kind}1")) / NODES,
                lambda: lone_ms("echo"),
            )


def memory():
    """Of every 40 requests, 2 never find a partner, and 2 are a pair whose node fails."""
    nodes = {"check": step("positive", "a"), "sum": step("add", "check", "b")}
    pipelines = {"joined": pipeline(nodes, inputs="ab", join={"timeout_s": 0.5})}
    with serving({}, pipelines=pipelines) as service, service.client() as client:
        outcomes, sizes = Counter(), []
        for _ in range(ROUNDS):
            streams = {port: client.stream("joined", max_pending=ROUND_REQUESTS) for port in "ab"}
            for seq in range(ROUND_REQUESTS // 2):
                for port, stream in streams.items():
                    key = f"{port}{seq}" if seq % 20 == 0 else seq
                    stream.send({port: -ROW if seq % 20 == 1 else ROW}, key=key)
            for stream in streams.values():
                stream.end()
                outcomes.update(codes(stream.results()))
            sizes.append((memory_mb(service.pid), sum(map(memory_mb, service.worker_pids()))))
        print(f"outcomes of {outcomes.total():,} requests: {dict(outcomes)}")
        for name, column in zip(("broker", "workers"), zip(*sizes, strict=True), strict=True):
            print(
                f"{name} memory after each {ROUND_REQUESTS:,}: {' '.join(f'{mb:.0f}' for mb in column)} MiB"
            )


if __name__ == "__main__":
    ocr()
    latency()
    memory()
