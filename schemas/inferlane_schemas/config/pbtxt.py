"""Parses Triton's config.pbtxt with the protobuf library.

The text format needs only each field's name and type, so a table stands in for Triton's model_config.proto.
The table also has the fields that Inferlane ignores, so that a misspelt field is an error, as in Triton.
The classes live in a descriptor pool of their own, and so cannot clash with tritonclient's.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pool, message_factory, text_format
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto

from inferlane_schemas.errors import SetupError, choices, printable, quoted

# Each enum's values, numbered from zero.
_ENUMS = {
    "DataType": "TYPE_INVALID TYPE_BOOL TYPE_UINT8 TYPE_UINT16 TYPE_UINT32 TYPE_UINT64 TYPE_INT8 TYPE_INT16 "
    "TYPE_INT32 TYPE_INT64 TYPE_FP16 TYPE_FP32 TYPE_FP64 TYPE_STRING TYPE_BF16",
    "Format": "FORMAT_NONE FORMAT_NHWC FORMAT_NCHW",
    "InstanceKind": "KIND_AUTO KIND_GPU KIND_CPU KIND_MODEL",
    "SecondaryKind": "KIND_NVDLA",
    "Priority": "PRIORITY_DEFAULT PRIORITY_MAX PRIORITY_MIN",
    "TimeoutAction": "REJECT DELAY",
    "ControlKind": "CONTROL_SEQUENCE_START CONTROL_SEQUENCE_READY CONTROL_SEQUENCE_END "
    "CONTROL_SEQUENCE_CORRID",
    "BatchInputKind": "BATCH_ELEMENT_COUNT BATCH_ACCUMULATED_ELEMENT_COUNT "
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO BATCH_MAX_ELEMENT_COUNT_AS_SHAPE BATCH_ITEM_SHAPE "
    "BATCH_ITEM_SHAPE_FLATTEN",
    "BatchOutputKind": "BATCH_SCATTER_WITH_INPUT_SHAPE",
}

# Each message's fields as `name:type`, with `*` after a repeated one. A map is a list of keys and values.
_MESSAGES = {
    "Model": "name:string platform:string backend:string runtime:string version_policy:VersionPolicy "
    "max_batch_size:uint32 input:Input* output:Output* batch_input:BatchInput* batch_output:BatchOutput* "
    "optimization:Optimization dynamic_batching:DynamicBatching sequence_batching:SequenceBatching "
    "ensemble_scheduling:Ensemble instance_group:InstanceGroup* default_model_filename:string "
    "cc_model_filenames:TextEntry* metric_tags:TextEntry* parameters:ParameterEntry* model_warmup:Warmup* "
    "model_operations:Operations model_transaction_policy:Transactions model_repository_agents:Agents "
    "response_cache:Switch model_metrics:Metrics",
    # Parts that several others use.
    "Switch": "enable:bool",
    "TextEntry": "key:string value:string",
    "Plugin": "name:string parameters:TextEntry*",
    # Versions.
    "VersionPolicy": "latest:Latest all:All specific:Specific",
    "Latest": "num_versions:uint32",
    "All": "",
    "Specific": "versions:int64*",
    # Tensors.
    "Input": "name:string data_type:DataType format:Format dims:int64* reshape:Reshape is_shape_tensor:bool "
    "allow_ragged_batch:bool optional:bool is_non_linear_format_io:bool",
    "Output": "name:string data_type:DataType dims:int64* reshape:Reshape label_filename:string "
    "is_shape_tensor:bool is_non_linear_format_io:bool",
    "Reshape": "shape:int64*",
    "BatchInput": "kind:BatchInputKind target_name:string* data_type:DataType source_input:string*",
    "BatchOutput": "kind:BatchOutputKind target_name:string* source_input:string*",
    # Devices.
    "InstanceGroup": "name:string kind:InstanceKind count:int32 gpus:uint32* rate_limiter:RateLimiter "
    "secondary_devices:SecondaryDevice* profile:string* passive:bool host_policy:string",
    "RateLimiter": "resources:Resource* priority:uint32",
    "Resource": "name:string global:bool count:uint32",
    "SecondaryDevice": "kind:SecondaryKind device_id:int64",
    "Optimization": "graph:Graph priority:Priority cuda:Cuda execution_accelerators:Accelerators "
    "input_pinned_memory:Switch output_pinned_memory:Switch gather_kernel_buffer_threshold:uint32 "
    "eager_batching:bool",
    "Accelerators": "gpu_execution_accelerator:Plugin* cpu_execution_accelerator:Plugin*",
    "Graph": "level:int32",
    "Cuda": "graphs:bool busy_wait_events:bool graph_spec:GraphSpec* output_copy_stream:bool",
    "GraphSpec": "batch_size:int32 input:ShapeEntry* graph_lower_bound:LowerBound",
    "LowerBound": "batch_size:int32 input:ShapeEntry*",
    "ShapeEntry": "key:string value:Shape",
    "Shape": "dim:int64*",
    # Scheduling.
    "DynamicBatching": "preferred_batch_size:uint32* max_queue_delay_microseconds:uint64 "
    "preserve_ordering:bool priority_levels:uint64 default_priority_level:uint64 "
    "default_queue_policy:QueuePolicy priority_queue_policy:QueuePolicyEntry*",
    "QueuePolicyEntry": "key:uint64 value:QueuePolicy",
    "QueuePolicy": "timeout_action:TimeoutAction default_timeout_microseconds:uint64 "
    "allow_timeout_override:bool max_queue_size:uint32",
    "SequenceBatching": "direct:Direct oldest:Oldest max_sequence_idle_microseconds:uint64 "
    "control_input:ControlInput* state:State* iterative_sequence:bool",
    "Direct": "max_queue_delay_microseconds:uint64 minimum_slot_utilization:float",
    "Oldest": "max_candidate_sequences:int32 preferred_batch_size:int32* "
    "max_queue_delay_microseconds:uint64 preserve_ordering:bool",
    "ControlInput": "name:string control:Control*",
    "Control": "kind:ControlKind int32_false_true:int32* fp32_false_true:float* bool_false_true:bool* "
    "data_type:DataType",
    "State": "input_name:string output_name:string data_type:DataType dims:int64* "
    "initial_state:InitialState* use_same_buffer_for_input_output:bool use_growable_memory:bool",
    "InitialState": "name:string data_type:DataType dims:int64* zero_data:bool data_file:string",
    "Ensemble": "step:Step*",
    "Step": "model_name:string model_version:int64 input_map:TextEntry* output_map:TextEntry* "
    "model_namespace:string",
    # The rest.
    "ParameterEntry": "key:string value:Parameter",
    "Parameter": "string_value:string",
    "Warmup": "name:string batch_size:uint32 inputs:WarmupEntry* count:uint32",
    "WarmupEntry": "key:string value:WarmupInput",
    "WarmupInput": "data_type:DataType dims:int64* zero_data:bool random_data:bool input_data_file:string",
    "Operations": "op_library_filename:string*",
    "Transactions": "decoupled:bool",
    "Agents": "agents:Plugin*",
    "Metrics": "metric_control:MetricControl*",
    "MetricControl": "metric_identifier:MetricIdentifier histogram_options:HistogramOptions",
    "MetricIdentifier": "family:string",
    "HistogramOptions": "buckets:double*",
}


def add_field(message: DescriptorProto, kind: str, name: str, number: int, repeated: bool = False) -> None:
    """`kind` is a scalar type in lower case, or the name of a message or an enum in the same file."""
    field = message.field.add(name=name, number=number)
    field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
    if kind.islower():
        field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type_name = kind


@cache
def model_class() -> Any:
    """The protobuf class for a whole config.pbtxt."""
    file = FileDescriptorProto(name="config.proto", syntax="proto3")
    for name, labels in _ENUMS.items():
        values = file.enum_type.add(name=name).value
        for number, label in enumerate(labels.split()):
            values.add(name=label, number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, entry in enumerate(fields.split(), 1):
            field_name, kind = entry.removesuffix("*").split(":")
            add_field(message, kind, field_name, number, repeated=entry.endswith("*"))
    built = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(built.message_types_by_name["Model"])


def parse_pbtxt(path: Path) -> Any:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    try:
        return text_format.Parse(text, model_class()())
    except text_format.ParseError as error:
        # Some errors at the end of the text carry no position.
        line = error.GetLine() or len(text.splitlines())
        raise SetupError(f"{path}, line {line}: {_explain(str(error))}") from None


def _explain(fault: str) -> str:
    if unknown := re.search(r'Message type "(\w+)" has no field named "(.*)"', fault):
        known = re.findall(r"(\w+):", _MESSAGES[unknown[1]])
        return f"unknown field {quoted(unknown[2])}; {choices(unknown[2], known) if known else 'remove it'}"
    # The library puts the position and often the whole line first. A file may be one long line.
    reason = re.sub(r"^\d+:\d+ : ('.*': )?", "", fault).rstrip(".")
    return f"{printable(reason[:200])}; correct the file, which must be in protobuf's text format"
