"""Asks a device for the precision that a model is to have, and makes sure that it computes in that."""

from pathlib import Path

import numpy as np

from inferlane_schemas.config.tables import Precision
from inferlane_schemas.errors import SetupError, quoted
from inferlane_worker.devices.names import CPU, CUDA, OPENVINO, TENSORRT, Device, is_on
from inferlane_worker.devices.nvidia import compute_capability
from inferlane_worker.devices.openvino import settings_of, with_setting
from inferlane_worker.devices.providers import Providers
from inferlane_worker.devices.session import open_session, plain_execute
from inferlane_worker.models.files.protos import TensorProto, declare_floats, one_node_model
from inferlane_worker.models.files.reading import Source
from inferlane_worker.models.model import ExecutionError

_HINT = "INFERENCE_PRECISION_HINT"
_OPENVINO_NAMES = {None: "f32", "bf16": "bf16", "fp16": "f16"}
_FRACTION_BITS = {"bf16": 7, "fp16": 10}
# The first generations of NVIDIA's GPUs that have the arithmetic.
_CAPABILITIES = {"bf16": (8, 0), "fp16": (5, 3)}
_REDUCING_OPTIONS = ("use_tf32", "trt_fp16_enable", "trt_bf16_enable", "trt_int8_enable")
_WIDTH = 64


def at_precision(device: Device, providers: Providers, precision: Precision | None) -> Providers:
    """The providers, set to this precision or else to the file's. Raises SetupError if they cannot be."""
    (provider, options), *others = providers

    def refusal(why: str) -> SetupError:
        return SetupError(f"device {quoted(device.label)} cannot compute in {precision}: {why}")

    if provider == OPENVINO:
        # Left alone, OpenVINO picks float16 on a GPU. An NPU has nothing else, and takes no hint.
        is_left = options["device_type"].startswith("NPU") or (not precision and is_reduced(providers))
        hinted = providers if is_left else with_setting(providers, _HINT, _OPENVINO_NAMES[precision])
        if precision and (bits := _fraction_bits(hinted)) != _FRACTION_BITS[precision]:
            used = next((name for name, each in _FRACTION_BITS.items() if each == bits), None)
            advice = f'set precision = "{used}"' if used else "remove precision"
            raise refusal(f"OpenVINO would use {used or 'float32'} on this hardware; {advice}")
        return hinted
    if not precision:
        return providers
    if provider not in (CUDA, TENSORRT):
        whose = "onnxruntime's CPU provider" if provider == CPU else provider
        raise refusal(
            f"{whose} has no such setting; use openvino:CPU, cuda:N or tensorrt:N, or remove precision"
        )
    found, needed = compute_capability(int(options.get("device_id", 0))), _CAPABILITIES[precision]
    if found and found < needed:
        raise refusal("it has compute capability {}.{}, and that needs {}.{}".format(*found, *needed))
    # CUDA has no option for it, and is given a graph of that type instead.
    return (
        [(provider, options | {f"trt_{precision}_enable": "True"}), *others]
        if provider == TENSORRT
        else providers
    )


def is_reduced(providers: Providers) -> bool:
    """Whether the providers' options ask for less than float32."""
    provider, options = providers[0]
    if provider != OPENVINO:
        return any(is_on(options.get(name)) for _, options in providers for name in _REDUCING_OPTIONS)
    hints = {each.get(_HINT, "f32") for each in settings_of(options).values()}
    return options.get("precision", "").upper() == "FP16" or not hints <= {"f32"}


def _fraction_bits(providers: Providers) -> int:
    """The bits of a fraction that outlast a matrix product. OpenVINO silently replaces a type it lacks."""
    model = one_node_model("MatMul", ["x", "w"])
    declare_floats(model.graph.input.add(name="x"), [_WIDTH, _WIDTH])
    declare_floats(model.graph.output[0], [_WIDTH, _WIDTH])
    weights = 2 * np.eye(_WIDTH, dtype=np.float32)
    model.graph.initializer.add(
        name="w", data_type=TensorProto.FLOAT, dims=weights.shape, raw_data=weights.tobytes()
    )
    session = open_session(
        Source(model.SerializeToString(), {}, "device"), Path("a trial model"), providers, 1, True
    )
    x = np.tile(1 + 0.5 ** np.arange(1, _WIDTH + 1), (_WIDTH, 1)).astype(np.float32)
    try:
        [y] = plain_execute(session)({"x": x})
    except ExecutionError as error:
        raise SetupError(f"a trial of the device's precision failed: {error}") from None
    return int(np.count_nonzero((y[0] == 2 * x[0]) & (x[0] > 1)))
