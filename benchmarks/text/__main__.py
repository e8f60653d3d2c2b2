"""`python -m benchmarks.text [--turns N] [--sentences N] [--only native]`. See docs/performance.md."""

import argparse
import asyncio
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

import benchmarks.common  # noqa: F401
from tests.support.gateway import addresses
from tests.support.real_models import CACHE, minilm_folder
from tests.support.service import serve

FASTEMBED = "fastembed==0.10.0"
MODEL = "all-MiniLM-L6-v2"
CPUS = len(os.sched_getaffinity(0))
CONNECTIONS = 256
# The settings of each reference are tried three times on this many sentences, and the best is used.
TRIAL = 300


def real_sentences(count):
    """From the Python language reference, which comes with Python."""
    prose = " ".join(" ".join(topics.values()).split())
    found = sorted({each for each in re.split(r"(?<=[a-z][.?!]) (?=[A-Z])", prose) if len(each) < 400})
    return random.Random(0).sample(found, count)


def timed(action, count):
    started = time.perf_counter()
    action()
    return count / (time.perf_counter() - started)


@cache
def bare_sessions(folder, count):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CPUS // count
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return [onnxruntime.InferenceSession(folder / "model.onnx", options) for _ in range(count)]


def bare(folder, tokens, setting, used=None):
    """Only the executions are timed. Tokenising, sorting and padding come before, and nothing is pooled."""
    (count, size), rows, feeds = setting, sorted(tokens[:used], key=len, reverse=True), []
    for start in range(0, len(rows), size):
        batch = rows[start : start + size]
        ids = np.array([row + [0] * (len(batch[0]) - len(row)) for row in batch])
        feeds.append({"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids})
    sessions, waiting = bare_sessions(folder, count), iter(feeds)

    def work(session):
        for feed in waiting:
            session.run(None, feed)

    with ThreadPoolExecutor(count) as pool:
        return timed(lambda: list(pool.map(work, sessions)), len(rows))


def native(client, sentences):
    def send():
        for result in client.map(MODEL, ({"text": each} for each in sentences)):
            assert not result.error, result.error

    return timed(send, len(sentences))


def over_http(address, sentences):
    """In base64, as the openai client asks. The generator is a bare socket, since it shares the CPUs."""
    host, port = address.split(":")
    bodies = [
        json.dumps({"model": MODEL, "input": s, "encoding_format": "base64"}).encode() for s in sentences
    ]
    head = (
        b"POST /v1/embeddings HTTP/1.1\r\nHost: %s\r\nContent-Type: application/json\r\n" % address.encode()
    )
    waiting = iter([b"%sContent-Length: %d\r\n\r\n%s" % (head, len(body), body) for body in bodies])

    async def call(reader, writer):
        for request in waiting:
            writer.write(request)
            header = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", header)[1]))
            assert header.startswith(b"HTTP/1.1 200"), body
        writer.close()

    async def run():
        connections = [await asyncio.open_connection(host, int(port)) for _ in range(CONNECTIONS)]
        started = time.perf_counter()
        await asyncio.gather(*(call(*each) for each in connections))
        return len(sentences) / (time.perf_counter() - started)

    return asyncio.run(run())


@contextmanager
def fastembed(folder, sentences):
    """Gives a function from a setting to a rate. fastembed is a library, and pays for no transport."""
    packages = CACHE / FASTEMBED.replace("==", "-")
    if not packages.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--target", packages, FASTEMBED], check=True
        )
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(folder, Path(scratch, "model")))
        # The published tokenizer pads every text to 128, which fastembed would follow.
        tokenizer = json.loads((copy / "tokenizer.json").read_text()) | {"padding": None}
        (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
        (copy / "special_tokens_map.json").write_text("{}")
        (texts := Path(scratch, "sentences.json")).write_text(json.dumps(sentences))
        quiet = {"PYTHONPATH": str(packages), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-P", Path(__file__).with_name("fastembed_turns.py"), copy, texts]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | quiet, **pipes) as process:

            def rate(setting, used=None):
                count, size = setting
                print(json.dumps([count, CPUS // count, size, used]), file=process.stdin, flush=True)
                return float(process.stdout.readline())

            yield rate


def at_its_best(name, rate, sizes):
    settings = [(count, size) for count in {1, CPUS} for size in sizes]
    for count in {1, CPUS}:
        rate((count, 8), 32)
    rates = np.median([[rate(setting, TRIAL) for setting in settings] for _ in range(3)], axis=0)
    best = settings[rates.argmax()]
    print(f"{name}: {best[0]} session(s), batches of {best[1]}", flush=True)
    return partial(rate, best)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--sentences", type=int, default=1200)
    parser.add_argument("--only", choices=["native"], help="leave out HTTP and fastembed")
    arguments = parser.parse_args()
    folder, sentences = minilm_folder(), real_sentences(arguments.sentences)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    tokens = [each.ids for each in tokenizer.encode_batch(sentences, padding=None, truncation=None)]
    lengths = sorted(map(len, tokens))
    mean = statistics.mean(lengths)
    print(f"{len(tokens)} sentences of {lengths[0]} to {lengths[-1]} tokens, {mean:.0f} on average")
    with ExitStack() as stack:
        flags = [] if arguments.only else ["--http", "127.0.0.1:0"]
        service = stack.enter_context(serve(folder, *flags, workers=None))
        sides = {"bare": at_its_best("bare", partial(bare, folder, tokens), (4, 8, 16))}
        sides["native"] = partial(native, stack.enter_context(service.client()), sentences)
        if not arguments.only:
            sides["/v1/embeddings"] = partial(over_http, addresses(service)["http"], sentences)
            sides["fastembed"] = at_its_best(
                "fastembed", stack.enter_context(fastembed(folder, sentences)), (1, 4, 32)
            )
        sides["native"]()
        turns = [{name: side() for name, side in sides.items()} for _ in range(arguments.turns)]
    for name in sides:
        ratios = sorted(turn[name] / turn["bare"] for turn in turns)
        rate = statistics.median(turn[name] for turn in turns)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{name}: {rate:.0f} a second, {statistics.median(ratios):.2f} of bare ({spread})")


if __name__ == "__main__":
    main()
