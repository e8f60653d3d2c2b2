"""Prints when each stretch of speech starts and ends: python run.py [ENDPOINT [RECORDING]]"""

import sys
from pathlib import Path

from inferlane import Client
from inferlane.files import read_inputs

RATE, CHUNK = 16000, 512
# Silero's own defaults: speech starts above one probability, and ends after a pause below the other.
STARTS, ENDS, PAUSE_S, SHORTEST_S = 0.5, 0.35, 0.1, 0.25


def chunks(recording):
    for item in read_inputs(recording, sample_rate=RATE, chunk=CHUNK):
        if item.error:
            sys.exit(f"{item.source}: {item.error}")
        yield item.feed


def probabilities(client, recording):
    for result in client.map("vad", chunks(recording)):
        if result.error:
            raise result.error
        yield result.outputs["output"].item()


def stretches(probabilities):
    start = end = None
    for number, probability in enumerate(probabilities):
        time = number * CHUNK / RATE
        if start is None and probability >= STARTS:
            start = time
        if start is not None and probability >= ENDS:
            end = time + CHUNK / RATE
        elif start is not None and time - end >= PAUSE_S:
            yield start, end
            start = None
    if start is not None:
        yield start, end


if __name__ == "__main__":
    recording = sys.argv[2] if sys.argv[2:] else Path(__file__).parent / ".cache/call.wav"
    with Client(*sys.argv[1:2]) as client:
        client.wait_ready("vad")
        for start, end in stretches(probabilities(client, recording)):
            if end - start >= SHORTEST_S:
                print(f"speech from {start:.2f} s to {end:.2f} s")
