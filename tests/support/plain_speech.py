"""The files of examples/speech, and its model in a plain loop on bare onnxruntime."""

import subprocess
import sys
import wave

import numpy as np

from tests.support.paths import ROOT

EXAMPLE = ROOT / "examples" / "speech"
MODEL, CALL = EXAMPLE / ".cache" / "silero_vad.onnx", EXAMPLE / ".cache" / "call.wav"
RATE, CHUNK, CONTEXT = 16000, 512, 64


def fetch_call():
    """Fetch the model and the recording, and give the recording's samples."""
    subprocess.run([sys.executable, EXAMPLE / "fetch.py"], check=True)
    with wave.open(str(CALL)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)


def with_context(samples):
    """The model's `input` for each chunk, as [chunks, 1, 576]."""
    padded = np.pad(samples, (CONTEXT, -len(samples) % CHUNK))
    return np.lib.stride_tricks.sliding_window_view(padded, CONTEXT + CHUNK)[::CHUNK, None].copy()


def probabilities(run, inputs):
    """`run` is `graphs.bare(MODEL)`, and `inputs` come from `with_context`."""
    state, rate, found = np.zeros((2, 1, 128), np.float32), np.array(RATE), []
    for each in inputs:
        outputs = run({"input": each, "state": state, "sr": rate})
        state = outputs["stateN"]
        found.append(outputs["output"])
    return np.ravel(found)
