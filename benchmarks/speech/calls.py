"""What each caller sends and when, and the answers that a plain loop on bare onnxruntime gives."""

import time
from collections.abc import Mapping

import numpy as np

from benchmarks.peers.workloads import BenchmarkError
from tests.support import plain_speech
from tests.support.graphs import bare
from tests.support.plain_speech import CHUNK, RATE

PERIOD_S = CHUNK / RATE
# This many callers start at different places in the recording. Further callers repeat those.
VOICES = 64
# A probability may differ by this much, since a batch rounds differently from a lone chunk.
_TOLERANCE = 1e-3


def real_time(callers: int, steps: int) -> np.ndarray:
    """When each request is due. Request N is step N // callers of caller N % callers."""
    return np.arange(callers * steps) * (PERIOD_S / callers)


class Calls:
    def __init__(self, steps: int) -> None:
        recording = plain_speech.fetch_call()
        starts = np.arange(VOICES) * (len(recording) // VOICES)
        voices = [np.resize(np.roll(recording, -start), steps * CHUNK) for start in starts]
        self.chunks = np.reshape(voices, (VOICES, steps, CHUNK))
        self._inputs = [list(plain_speech.with_context(voice)) for voice in voices]
        self._run = bare(plain_speech.MODEL)
        self._expected = self._plain_loops()

    def _plain_loops(self) -> np.ndarray:
        return np.array([plain_speech.probabilities(self._run, inputs) for inputs in self._inputs])

    def bare_cpu_s(self) -> float:
        """For one chunk, on one thread, with its context already in front of it."""
        started = time.thread_time()
        count = self._plain_loops().size
        return (time.thread_time() - started) / count

    def check(self, side: str, callers: int, answers: Mapping[int, np.ndarray]) -> None:
        """`answers` are by request. A caller's state is unknown after a failure, so its check ends there."""
        if not answers:
            raise BenchmarkError(f"{side} answered no chunk")
        for caller in range(callers):
            for step, expected in enumerate(self._expected[caller % VOICES]):
                if (answer := answers.get(step * callers + caller)) is None:
                    break
                if not abs(answer.item() - expected) <= _TOLERANCE:
                    where = f"chunk {step} of caller {caller}"
                    raise BenchmarkError(f"{side} gave {answer.item():.4f} for {where}, not {expected:.4f}")
