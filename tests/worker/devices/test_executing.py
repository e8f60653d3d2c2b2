"""The choice for each provider. CPU sessions stand in for the devices' own."""

from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest

from inferlane_worker.devices.binding import BoundExecute
from inferlane_worker.devices.executing import Traits, choose_executes, traits_of
from inferlane_worker.devices.names import CPU, CUDA, OPENVINO, TENSORRT
from inferlane_worker.devices.openvino import SmallInputGuard
from inferlane_worker.models.model import ExecutionError
from tests.support.graphs import mlp, parse


def choose(graph, provider, traits):
    """Both executes, and the provider of each further session that was opened."""
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=[CPU])
    open_on = Mock(return_value=session)
    run, trial, _ = choose_executes(
        session, open_on, [(provider, {})], traits, few_shapes=False, steady_outputs=True, loop_limit_s=1
    )
    return run, trial, [call.args[0][0][0] for call in open_on.call_args_list]


@pytest.mark.parametrize("provider", [CUDA, TENSORRT])
def test_a_gpu_binds_its_buffers_unless_an_output_is_text(provider):
    text = parse("(float[N] x) => (string[N] y) { y = Cast<to=8>(x) }")
    assert isinstance(choose(mlp(), provider, traits_of(mlp()))[0], BoundExecute)
    assert not isinstance(choose(text, provider, traits_of(text))[0], BoundExecute)


def test_openvino_guards_convolutions_and_tries_loops_on_a_session_of_their_own():
    traits = Traits(has_loops=True, has_convolutions=True, has_float16=False, lookups=())
    _, trial, opened = choose(mlp(), OPENVINO, traits)
    assert isinstance(trial, SmallInputGuard)
    assert opened == [CPU, OPENVINO, CPU]


@pytest.mark.parametrize(("provider", "checked"), [(CPU, False), (OPENVINO, True), (CUDA, True)])
def test_indices_are_checked_first_on_every_provider_but_the_cpu(provider, checked):
    graph = parse("(int64 i) => (float y) { y = Gather(table, i) }", table=[5.0, 6.0])
    for execute in choose(graph, provider, traits_of(graph))[:2]:
        with pytest.raises(ExecutionError) as caught:
            execute({"i": np.array(9)})
        assert ("has the index 9" in str(caught.value)) == checked
