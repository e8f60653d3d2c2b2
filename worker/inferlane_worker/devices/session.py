"""An onnxruntime session on exactly the device that was asked for, and the cheapest way to run it."""

import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import SetupError, printable
from inferlane_worker.devices import nvidia_libraries
from inferlane_worker.devices.engine_cache import cached_files, sole_builder, with_cache_key
from inferlane_worker.devices.names import CPU, TENSORRT, Device, short_name
from inferlane_worker.devices.providers import DeviceError, Providers
from inferlane_worker.devices.saturation import EXACT_SUMS_OPTION
from inferlane_worker.models.files.protos import declare_floats, one_node_model
from inferlane_worker.models.files.reading import Source
from inferlane_worker.models.model import Execute, ExecutionError

_Shape = Sequence[int | str]

_FATAL_ONLY = 4
# The arena frees memory after this many executions in a row on under a quarter of the largest input.
_SMALL_EXECUTIONS = 32
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|\S+\.(?:cc|cpp|cu|h):\d+ "
    r"(?:[^()]*?::[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])? |\w+ )?"
)


def reason(error: Exception) -> str:
    """The runtime's message on one line, without its status code and C++ source locations."""
    return printable(" ".join(_NOISE.sub("", str(error)[:4000]).split()))[:1000]


def check_device(device: Device, providers: Providers) -> None:
    """Try a device with a one-node model, so that its faults are not taken for a model's."""
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    if providers[0][0] == CPU:
        return
    if device.kind in nvidia_libraries.KINDS:
        nvidia_libraries.preload(device)
    trial_session("Relu", {"x": [1, 4]}, [1, 4], device, providers)


def trial_session(
    operator: str, inputs: Mapping[str, _Shape], output: _Shape, device: Device, providers: Providers
) -> Any:
    """A session for one operator on floats of these shapes, so that any fault is the device's."""
    model = one_node_model(operator, inputs)
    for name, shape in inputs.items():
        declare_floats(model.graph.input.add(name=name), shape)
    declare_floats(model.graph.output[0], output)
    try:
        return _create(Source(model.SerializeToString(), {}, "device"), _options(1), providers)
    except Exception as error:
        cause = reason(error).rstrip(".")
    if device.kind in nvidia_libraries.KINDS:
        raise nvidia_libraries.start_error(device, cause)
    options = ", ".join(f"{name}={value}" for name, value in providers[0][1].items())
    fix = "check that this device and its driver are present, and that it takes these options"
    raise DeviceError(device, cause, f"{fix}: {printable(options) or 'none'}")


def open_session(source: Source, path: Path, providers: Providers, threads: int, few_shapes: bool) -> Any:
    options = _options(threads)
    # A device's own build of onnxruntime may be too old for this call, and then maps the files itself.
    if source.weights and hasattr(options, "add_external_initializers_from_files_in_memory"):
        contents = list(source.weights.values())
        options.add_external_initializers_from_files_in_memory(
            list(source.weights), contents, list(map(len, contents))
        )
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    if source.exact_sums:
        options.add_session_config_entry(EXACT_SUMS_OPTION, "1")
    # The runtime keeps a memory plan for every shape it has seen, for ever.
    options.enable_mem_pattern = few_shapes
    provider = providers[0][0]
    if provider != CPU:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        session = _create(source, options, providers)
    except Exception as error:
        text = reason(error).rstrip(".")
        fix = _fix(text, with_cache_key(providers, source))
        raise SetupError(f"onnxruntime {onnxruntime.__version__} cannot load {path}: {text}; {fix}") from None
    if provider != CPU and (placed := placements(session)) and provider not in placed:
        other = short_name(placed[0])
        raise SetupError(
            f"{provider} runs none of its operators; put it on {other}, or add {other} as a fallback"
        )
    return session


def placements(session: Any) -> list[str]:
    """The provider of each part of the graph. It is empty for older releases, which cannot say."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return []
    return [part.ep_name for part in session.get_provider_graph_assignment_info()]


def _fix(cause: str, providers: Providers) -> str:
    if "IR version" in cause or "opset" in cause.lower():
        return "export it for an older opset, or upgrade onnxruntime"
    if "construct locale" in cause:
        return "install that locale, or export the model with another, such as C.UTF-8"
    if providers[0][0] != TENSORRT:
        return "export the model again"
    if "profiles" in cause:
        return (
            "add those tensors to trt_profile_min_shapes, trt_profile_opt_shapes and trt_profile_max_shapes"
        )
    if "deserialize" in cause and (start := cached_files(providers)):
        return f"delete {start}*"
    return "try it on cuda"


def _options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    # Threads spin between the nodes of an execution, and sleep as soon as it ends.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _create(source: Source, options: Any, providers: Providers) -> Any:
    providers = with_cache_key(providers, source)
    with sole_builder(providers):
        session = onnxruntime.InferenceSession(source.data, options, providers=providers, enable_fallback=0)
    session.disable_fallback()
    if session.get_providers()[0] != providers[0][0]:
        raise RuntimeError(f"{providers[0][0]} did not start")
    # Free the model's bytes, which onnxruntime keeps only to rebuild the session on a fallback provider.
    session._model_bytes = None
    return session


def plain_execute(session: Any, run_options: Any = None) -> Execute:
    # The public `run` repeats in Python the checks that the runtime makes anyway.
    run = session._sess.run
    names = [output.name for output in session.get_outputs()]
    # For an input that is also an output, older releases return the caller's memory, which is soon reused.
    inputs = {value.name for value in (*session.get_inputs(), *session.get_overridable_initializers())}
    passed_through = [position for position, name in enumerate(names) if name in inputs]

    def plain(feed: Mapping[str, Array]) -> list[Array]:
        try:
            outputs: list[Array] = run(names, feed, run_options)
        except Exception as error:
            raise ExecutionError(reason(error)) from None
        for position in passed_through:
            outputs[position] = outputs[position].copy()
        return outputs

    return plain


def shrinking_execute(session: Any) -> Execute:
    """For inputs of any size: gives back the memory of a large request once the requests are small again."""
    run_options = onnxruntime.RunOptions()
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    keep, shrink = plain_execute(session), plain_execute(session, run_options)
    largest = small_count = 0

    def shrinking(feed: Mapping[str, Array]) -> list[Array]:
        nonlocal largest, small_count
        size = sum([array.size for array in feed.values()])
        if size * 4 >= largest:
            largest, small_count = max(largest, size), 0
        elif (small_count := small_count + 1) >= _SMALL_EXECUTIONS:
            largest = small_count = 0
            return shrink(feed)
        return keep(feed)

    return shrinking


def limited_execute(session: Any, limit_s: float) -> Execute:
    """Raises TimeoutError after `limit_s`. On made-up inputs, a loop in the graph may never end."""

    def limited(feed: Mapping[str, Array]) -> list[Array]:
        run_options = onnxruntime.RunOptions()
        timer = threading.Timer(limit_s, setattr, (run_options, "terminate", True))
        timer.start()
        try:
            return plain_execute(session, run_options)(feed)
        except ExecutionError:
            if run_options.terminate:
                raise TimeoutError from None
            raise
        finally:
            timer.cancel()

    return limited
