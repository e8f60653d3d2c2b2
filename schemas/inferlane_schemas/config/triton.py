"""Translates a Triton config.pbtxt into the keys of a `[models.NAME]` table.

Each setting is taken, ignored or refused. A setting is refused if a model served without it would give other
results than under Triton. Ignored settings are listed, so that none is dropped in silence.
"""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.config.triton_state import control_constants, state_table
from inferlane_schemas.errors import SetupError, quoted

_ONNX_RUNTIME = {
    "backend": "onnxruntime",
    "platform": "onnxruntime_onnx",
    "runtime": "libtriton_onnxruntime.so",
}
# The values of an instance group's `kind`.
_AUTO, _GPU, _CPU, _MODEL = range(4)
_TENSORRT_PROFILES = ("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes")

# One device, or several to try in turn.
_Device = tuple[str, ...]


@dataclass
class TritonSettings:
    # Keys of a `[models.NAME]` table.
    table: dict[str, Any] = field(default_factory=dict)
    # The name of the model's file in a version folder, if the configuration gives one.
    filename: str | None = None
    # The configuration names onnxruntime as its backend, so the backend need not be told from file names.
    names_backend: bool = False
    # The only versions that may be served, if the configuration lists them.
    versions: frozenset[int] | None = None
    ignored: list[str] = field(default_factory=list)


def read_triton_settings(path: Path, name: str) -> TritonSettings:
    """Read the config.pbtxt of the model called `name`. Raise SetupError if the model cannot be served."""
    # Importing protobuf takes time that most commands need not spend.
    from inferlane_schemas.config.pbtxt import parse_pbtxt

    config = parse_pbtxt(path)
    settings = TritonSettings(
        filename=config.default_model_filename or None, names_backend=bool(config.backend or config.platform)
    )
    try:
        _refuse_other_backends(config)
        _refuse_changed_answers(config)
        _take_versions(config.version_policy, settings)
        _take_batching(config, settings)
        _take_state(config, settings)
        _take_devices(config, settings)
        _take_parameters(config, settings)
        _check_limits(settings.table)
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None
    _name_the_rest(config, name, settings)
    return settings


def _refuse_other_backends(config: Any) -> None:
    if config.platform == "ensemble" or config.HasField("ensemble_scheduling"):
        raise ValueError("an ensemble is not served; write it as a pipeline in a configuration file")
    for key, expected in _ONNX_RUNTIME.items():
        if (given := getattr(config, key)) not in ("", expected):
            raise ValueError(
                f"{key} {quoted(given)} is not served, only {quoted(expected)}; export the model to ONNX"
            )


def _refuse_changed_answers(config: Any) -> None:
    found = {
        "sequence_batching.iterative_sequence": config.sequence_batching.iterative_sequence,
        "batch_input": config.batch_input,
        "batch_output": config.batch_output,
        "cc_model_filenames": config.cc_model_filenames,
        "model_operations": config.model_operations.op_library_filename,
        "model_repository_agents": config.model_repository_agents.agents,
        "model_transaction_policy.decoupled": config.model_transaction_policy.decoupled,
    }
    for role in ("input", "output"):
        for tensor in getattr(config, role):
            where = f"on {role} {quoted(tensor.name)}"
            found[f"reshape {where}"] = tensor.HasField("reshape") and tensor.reshape.shape != tensor.dims
            for flag in ("is_shape_tensor", "allow_ragged_batch", "is_non_linear_format_io"):
                found[f"{flag} {where}"] = getattr(tensor, flag, False)
    if names := [name for name, is_set in found.items() if is_set]:
        raise ValueError(
            f"cannot apply {', '.join(names)}, so answers would differ from Triton's; "
            "if clients can do without that, remove it or serve the .onnx file by itself"
        )


def _take_versions(policy: Any, settings: TritonSettings) -> None:
    if len(chosen := _set_fields(policy)) > 1:
        raise ValueError(f"version_policy has {' and '.join(chosen)}; keep one")
    if policy.HasField("specific"):
        settings.versions = frozenset(policy.specific.versions)
    if policy.HasField("all") or policy.latest.num_versions > 1 or len(settings.versions or ()) > 1:
        settings.ignored.append("version_policy's versions other than the highest")


def _take_batching(config: Any, settings: TritonSettings) -> None:
    scheduler, batching = _scheduler(config)
    if config.max_batch_size:
        settings.table["max_batch"] = config.max_batch_size
    elif config.input and scheduler:
        # Triton does not batch a model whose listed inputs have no batch axis, so it would not wait either.
        settings.ignored.append(f"{scheduler} (max_batch_size is 0)")
        return
    if scheduler == "sequence_batching.direct":
        # Its delay is a wait for a share of Triton's batch slots, and there are no slots here.
        settings.ignored += [f"{scheduler}.{key}" for key in _set_fields(batching)]
        return
    # Preferred sizes are not `batch_sizes`: Triton also runs other sizes, and adds no filler rows.
    # But the largest preferred size ends the wait for more rows, which is what `max_batch` does here.
    preferred = set(batching.preferred_batch_size)
    if batching.max_queue_delay_microseconds:
        settings.table["max_wait_ms"] = batching.max_queue_delay_microseconds / 1000
        if preferred:
            largest = max(preferred)
            settings.table["max_batch"] = min(largest, config.max_batch_size or largest)
            preferred.remove(largest)
    if preferred:
        settings.ignored.append(f"{scheduler}.preferred_batch_size {sorted(preferred)}")
    # Results are always in order here.
    taken = ("max_queue_delay_microseconds", "preferred_batch_size", "preserve_ordering")
    settings.ignored += [f"{scheduler}.{key}" for key in _set_fields(batching) if key not in taken]


def _scheduler(config: Any) -> tuple[str, Any]:
    """The name and the settings of what forms Triton's batches. The name is empty if none is chosen."""
    sequences = config.sequence_batching
    if config.HasField("dynamic_batching") and config.HasField("sequence_batching"):
        raise ValueError("it has dynamic_batching and sequence_batching; keep one")
    if sequences.HasField("direct") and sequences.HasField("oldest"):
        raise ValueError("sequence_batching has direct and oldest; keep one")
    for strategy in ("direct", "oldest"):
        if sequences.HasField(strategy):
            return f"sequence_batching.{strategy}", getattr(sequences, strategy)
    return "dynamic_batching" if config.HasField("dynamic_batching") else "", config.dynamic_batching


def _take_state(config: Any, settings: TritonSettings) -> None:
    sequences, state = config.sequence_batching, state_table(config)
    if state:
        settings.table["state"] = state
    if constants := control_constants(config):
        settings.table["constants"] = constants
    if sequences.max_sequence_idle_microseconds:
        settings.ignored.append(
            "sequence_batching.max_sequence_idle_microseconds (the gateway's own applies)"
        )
    for entry in sequences.state:
        buffers = ("use_same_buffer_for_input_output", "use_growable_memory")
        settings.ignored += [f"sequence_batching.state.{key}" for key in buffers if getattr(entry, key)]
    for output in config.output:
        if output.name in state.values():
            settings.ignored.append(f"output {quoted(output.name)} (results leave the state out)")


def _take_devices(config: Any, settings: TritonSettings) -> None:
    gpu, cpu = _take_accelerators(config.optimization.execution_accelerators, settings)
    groups = [group for group in config.instance_group if not group.passive]
    if config.instance_group and not groups:
        raise ValueError("every instance_group is passive, so none would answer; remove `passive`")
    # A configuration without groups stands for one group of KIND_AUTO.
    requested = [(group.kind, list(group.gpus), group.count) for group in groups] or [(_AUTO, [], 0)]
    counts: Counter[_Device] = Counter()
    for kind, numbers, count in requested:
        if kind not in (_AUTO, _GPU, _CPU, _MODEL) or (numbers and kind in (_CPU, _MODEL)):
            raise ValueError("an instance_group must be KIND_CPU without gpus, KIND_GPU or KIND_AUTO")
        if kind == _GPU or (kind == _AUTO and (numbers or gpu)):
            fallback = (cpu,) if kind == _AUTO else ()
            devices = [(f"{gpu or 'cuda'}:{number}", *fallback) for number in numbers or [0]]
            if not numbers:
                settings.ignored.append("GPUs other than 0 (list them in instance_group.gpus)")
        else:
            devices = [(cpu,)]
        counts.update(dict.fromkeys(devices, max(count, 1)))
    # `workers` is one number for all devices. Unequal counts become a list that repeats each device.
    is_even = len(set(counts.values())) == 1
    if not is_even and counts.total() > 1024:
        raise ValueError(f"instance_group asks for {counts.total()} instances; the limit is 1024")
    listed = list(counts if is_even else counts.elements())
    if listed != [("cpu",)]:
        settings.table["devices"] = [device[0] if len(device) == 1 else list(device) for device in listed]
    if any(group.count > 0 for group in groups) or max(counts.values()) > 1:
        settings.table["workers"] = max(counts.values()) if is_even else 1
    for group in config.instance_group:
        taken = ("name", "kind", "count", "gpus")
        settings.ignored += [f"instance_group.{key}" for key in _set_fields(group) if key not in taken]


def _take_accelerators(accelerators: Any, settings: TritonSettings) -> tuple[str | None, str]:
    """Give the kind of GPU device, if the configuration names one, and the CPU device."""
    options: dict[str, dict[str, str | bool]] = {}
    for accelerator in accelerators.gpu_execution_accelerator:
        parameters = {entry.key: entry.value for entry in accelerator.parameters}
        if accelerator.name == "tensorrt":
            options["tensorrt"] = _tensorrt_options(parameters, settings)
        elif accelerator.name == "cuda":
            options["cuda"] = parameters
        else:
            raise ValueError(
                f'gpu_execution_accelerator is {quoted(accelerator.name)}; write "tensorrt" or "cuda"'
            )
    if given := {provider: table for provider, table in options.items() if table}:
        settings.table["provider_options"] = given
    cpu = "cpu"
    for accelerator in accelerators.cpu_execution_accelerator:
        if accelerator.name != "openvino":
            raise ValueError(f'cpu_execution_accelerator is {quoted(accelerator.name)}; write "openvino"')
        cpu = "openvino:CPU"
        settings.ignored += [f"openvino's parameter {quoted(entry.key)}" for entry in accelerator.parameters]
    return next((kind for kind in ("tensorrt", "cuda") if kind in options), None), cpu


def _tensorrt_options(parameters: dict[str, str], settings: TritonSettings) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for key, value in parameters.items():
        if key == "precision_mode":
            if value not in ("FP32", "FP16"):
                raise ValueError(
                    f'TensorRT\'s precision_mode is {quoted(value)}; write "FP32" or "FP16", or serve the '
                    ".onnx file with provider_options in a configuration file"
                )
            options["trt_fp16_enable"] = value == "FP16"
        elif key == "trt_layer_norm_fp32_fallback":
            options[key] = value.lower() in ("1", "true", "on")
        elif key == "max_workspace_size_bytes":
            options["trt_max_workspace_size"] = value
        elif key in _TENSORRT_PROFILES:
            options[key] = value
        else:
            settings.ignored.append(f"tensorrt's parameter {quoted(key)}")
    return options


def _take_parameters(config: Any, settings: TritonSettings) -> None:
    for key, value in {entry.key: entry.value.string_value for entry in config.parameters}.items():
        if key != "intra_op_thread_count":
            settings.ignored.append(f"parameter {quoted(key)}")
        elif not value.strip().isdecimal():
            raise ValueError(f"intra_op_thread_count is {quoted(value)}; write a whole number, 0 or more")
        elif threads := int(value):
            settings.table["threads"] = threads


def _check_limits(table: dict[str, Any]) -> None:
    origins = {
        "workers": "instance_group's count",
        "threads": "intra_op_thread_count",
        "max_batch": "max_batch_size or preferred_batch_size",
        "max_wait_ms": "max_queue_delay_microseconds",
    }
    for key in origins.keys() & table.keys():
        try:
            msgspec.convert({"path": "", key: table[key]}, ModelConfig, dec_hook=lambda *_: Path())
        except msgspec.ValidationError as error:
            expected = str(error).partition(" - at ")[0]
            raise ValueError(f"{origins[key]} gives {key} = {table[key]}: {expected}; change it") from None


def _name_the_rest(config: Any, name: str, settings: TritonSettings) -> None:
    if config.name not in ("", name):
        settings.ignored.append(f"name {quoted(config.name)} (the folder's name is used)")
    if config.input or config.output:
        settings.ignored.append("input and output (the ONNX file's own are served)")
    if any(output.label_filename for output in config.output):
        settings.ignored.append("label_filename")
    tuning = [key for key in _set_fields(config.optimization) if key != "execution_accelerators"]
    settings.ignored += [f"optimization.{key}" for key in tuning]
    unused = ("metric_tags", "model_warmup", "response_cache", "model_metrics")
    settings.ignored += [key for key in _set_fields(config) if key in unused]
    settings.ignored = list(dict.fromkeys(settings.ignored))


def _set_fields(message: Any) -> list[str]:
    return [descriptor.name for descriptor, _ in message.ListFields()]
