"""The stock Silero VAD in a worker, against a plain loop on bare onnxruntime."""

import numpy as np
import pytest

from inferlane_schemas.config.tables import ModelConfig
from inferlane_worker.loading.load import load_model
from tests.support import real_models
from tests.support.graphs import assert_same, bare, normal
from tests.support.service import output
from tests.support.stream_rig import StreamRig

pytestmark = pytest.mark.external
STREAMS = 16


def rig_for(**tables):
    config = ModelConfig(path=real_models.silero(), batch_sizes=[STREAMS], **tables)
    return StreamRig(load_model("vad", config, "cpu", 1))


@pytest.mark.parametrize(("rate", "context", "chunk"), [(16000, 64, 512), (8000, 32, 256)])
def test_streams_share_batches_and_equal_a_plain_loop(rate, context, chunk):
    rig = rig_for(state={"state": "stateN"}, context={"input": context}, constants={"sr": rate})
    run, audio = bare(real_models.silero()), normal(STREAMS, 1, 10 * chunk) / 8
    padded = np.pad(audio, [(0, 0), (0, 0), (context, 0)])
    held, states = None, [np.zeros((2, 1, 128), np.float32)] * STREAMS
    for start in range(0, 10 * chunk, chunk):
        replies = rig.steps([{"": own[:, start : start + chunk]} for own in audio], held)
        held = [reply.state for reply in replies]
        for index, reply in enumerate(replies):
            window = padded[index, :, start : start + context + chunk]
            expected = run({"input": window, "state": states[index], "sr": np.array(rate)})
            states[index] = expected["stateN"]
            assert_same(reply.outputs["output"], expected["output"], 1e-5)
    assert rig.batches == [STREAMS] * 10


def test_it_is_batched_with_no_tables():
    rig, run = rig_for(), bare(real_models.silero())
    feeds = [
        {"input": normal(1, 576, seed=n) / 8, "state": normal(2, 1, 128, seed=n), "sr": np.array(16000)}
        for n in range(STREAMS)
    ]
    for feed, reply in zip(feeds, rig.steps(feeds), strict=True):
        for name, expected in run(feed).items():
            assert_same(reply.outputs[name], expected)
    assert rig.batches == [STREAMS]


def test_check_suggests_its_state():
    assert 'state = { state = "stateN" }' in output("check", real_models.silero())
