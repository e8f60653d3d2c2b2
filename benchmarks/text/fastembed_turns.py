"""Runs in fastembed's own environment. For each line of input, a setting, it prints sentences a second."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from fastembed import TextEmbedding

folder, sentences = sys.argv[1], json.loads(Path(sys.argv[2]).read_text())


@cache
def models(count, threads):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return [TextEmbedding(name, threads=threads, specific_model_path=folder) for _ in range(count)]


for line in sys.stdin:
    count, threads, batch, used = json.loads(line)
    loaded, started = models(count, threads), time.perf_counter()
    with ThreadPoolExecutor(count) as pool:
        shares = [sentences[index:used:count] for index in range(count)]
        done = sum(pool.map(lambda model, share, n=batch: len(list(model.embed(share, n))), loaded, shares))
    print(done / (time.perf_counter() - started), flush=True)
