"""The stock Silero model finds the speech in a real telephone call."""

import json
import re
import sys

import numpy as np
import pytest

from examples.speech import run
from tests.support import plain_speech
from tests.support.audio import encode, write_wav
from tests.support.graphs import bare
from tests.support.plain_speech import CALL, EXAMPLE, MODEL, RATE
from tests.support.service import output, serve

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def call():
    return plain_speech.fetch_call()


@pytest.fixture(scope="module")
def service(call):
    with serve(EXAMPLE / "service.toml", workers=2) as service:
        yield service


def printed(service, *recording):
    return output(EXAMPLE / "run.py", service.endpoint, *recording, command=[sys.executable])


def times(text):
    return np.array(re.findall(r"speech from (\S+) s to (\S+) s", text), float)


def plain(samples):
    return plain_speech.probabilities(bare(MODEL), plain_speech.with_context(samples))


def test_the_times_agree_with_the_annotation_that_comes_with_the_call(service):
    turns = np.loadtxt(CALL.with_suffix(".rttm"), usecols=(3, 4))
    annotated = []
    for start, length in turns:
        if annotated and start <= annotated[-1][1]:
            annotated[-1][1] = max(annotated[-1][1], start + length)
        else:
            annotated.append([start, start + length])

    text = printed(service)

    np.testing.assert_allclose(times(text), annotated, atol=0.15)
    assert text in (EXAMPLE / "README.md").read_text()


def test_speech_is_found_where_it_was_put_in_a_compressed_file_of_another_rate(service, call, tmp_path):
    recording = np.zeros(12 * RATE)
    recording[2 * RATE : 5 * RATE] = call[11 * RATE : 14 * RATE]
    recording[8 * RATE : 10 * RATE] = call[22 * RATE : 24 * RATE]
    upsampled = 3 * np.fft.irfft(np.fft.rfft(recording), 3 * len(recording))

    text = printed(service, encode(tmp_path / "spliced.mp3", upsampled, "libmp3lame", 3 * RATE))

    np.testing.assert_allclose(times(text), [[2, 5], [8, 10]], atol=0.15)


def test_the_probabilities_equal_a_plain_loop(service, call):
    with service.client() as client:
        np.testing.assert_allclose(list(run.probabilities(client, CALL)), plain(call), atol=1e-4)


def test_send_starts_each_file_from_fresh_state(service, call, tmp_path):
    parts = [call[11 * RATE : 13 * RATE], call[23 * RATE : 24 * RATE]]
    files = [write_wav(tmp_path / f"{number}.wav", part) for number, part in enumerate(parts)]

    flags = ["--sample-rate", 16000, "--chunk", 512, "--json", "--connect", service.endpoint]
    outputs = [json.loads(line)["outputs"] for line in output("send", "vad", *files, *flags).splitlines()]

    assert all(list(each) == ["output"] for each in outputs)
    expected = np.hstack([plain(part) for part in parts])
    np.testing.assert_allclose(np.ravel([each["output"] for each in outputs]), expected, atol=1e-4)
