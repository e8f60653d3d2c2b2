"""What the metrics cost on the MLP, and what a scrape does to requests.

The reference is this same service with the broker's counting switched off. Its workers still report their
batches, at one small record each.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path

from benchmarks.common import compare, median_seconds, mlp, rate
from tests.support.graphs import normal
from tests.support.models import configure
from tests.support.service import COMMAND, serve

UNCOUNTED = """
from inferlane_broker import counters
from inferlane_cli.main import main

for kind, method in (
    (counters.Histogram, "observe"),
    (counters.ModelStats, "ended"),
    (counters.ModelStats, "ran"),
    (counters.StreamStats, "published"),
):
    getattr(kind, method)
    setattr(kind, method, lambda *_: None)
main()
"""
STREAMS = 256


def scrape_on_demand(url, wanted, scrapes):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while wanted.wait():
        with opener.open(url, timeout=60) as response:
            response.read()
        scrapes.value += 1


@contextmanager
def scraper(service):
    """Gives a function that takes a measure while another process scrapes without a pause."""
    spawn = multiprocessing.get_context("spawn")
    wanted, scrapes = spawn.Event(), spawn.Value("q")
    process = spawn.Process(target=scrape_on_demand, args=(service.http + "/metrics", wanted, scrapes))

    def await_scrape():
        done = scrapes.value
        while scrapes.value == done:
            assert process.is_alive()
            time.sleep(0.001)

    def during(measure):
        wanted.set()
        await_scrape()
        result = measure()
        wanted.clear()
        time.sleep(0.3)
        return result

    process.start()
    try:
        yield during
    finally:
        process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each measurement")
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    feeds = [{"x": row} for row in normal(1024, 1, 784)]

    def mapped(client):
        def some():
            return sum(len(result.outputs["y"]) for result in client.map("mlp", islice(cycle(feeds), 20_000)))

        return rate(some, options.seconds)

    def lone_ms(client, percentile=50):
        durations, until = [], time.perf_counter() + options.seconds
        while time.perf_counter() < until or len(durations) < 100:
            durations.append(median_seconds(lambda: client.infer("mlp", feeds[0]), 1))
        return 1000 * statistics.quantiles(durations, n=100)[percentile - 1]

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        config = configure(Path(folder), {"mlp": mlp()})
        service, uncounted = (
            stack.enter_context(serve(config, workers=None, command=command))
            for command in (COMMAND, [sys.executable, "-c", UNCOUNTED])
        )
        client, other = (stack.enter_context(each.client()) for each in (service, uncounted))
        for title, unit, measure in (("client.map", "rows/s", mapped), ("lone request", "ms", lone_ms)):
            compare(
                f"{title}, with metrics against without",
                unit,
                lambda measure=measure: measure(client),
                lambda measure=measure: measure(other),
                options.turns,
            )
        assert service.metric("inferlane_requests_total") and not uncounted.metric("inferlane_requests_total")

        streams = [client.stream("mlp", f"camera-{number}") for number in range(STREAMS)]
        for stream in streams:
            stream.send(feeds[0])
            next(iter(stream.results()))
        lines = service.get("/metrics")[1].count("\n")
        seconds = median_seconds(lambda: service.get("/metrics"), 5)
        print(f"a scrape with {STREAMS} streams: {lines:,} lines in {seconds * 1000:.0f} ms")
        during = stack.enter_context(scraper(service))
        for title, unit, measure in (
            ("client.map", "rows/s", lambda: mapped(client)),
            ("lone request, median", "ms", lambda: lone_ms(client)),
            ("lone request, p99", "ms", lambda: lone_ms(client, 99)),
        ):
            compare(
                f"{title}, scraped without a pause against never",
                unit,
                lambda measure=measure: during(measure),
                measure,
                options.turns,
            )


if __name__ == "__main__":
    main()
