"""Message classes for inference.proto.

They are built at import in a pool of their own. Generated code would claim the package `inference` in the
default pool, as tritonclient does, and would tie the gateway to one range of protobuf versions.
"""

import re
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from inferlane_schemas.config.pbtxt import add_field

SERVICE = "inference.GRPCInferenceService"

_BLOCK = re.compile(r"^(message|enum) (\w+) \{(\}|.*?^\})", re.MULTILINE | re.DOTALL)
_FIELD = re.compile(r"(repeated )?(?:map<(\w+), (\w+)>|(\w+)) (\w+) = (\d+);")


def _add_message(file: FileDescriptorProto, name: str, body: str) -> None:
    message = file.message_type.add(name=name)
    for repeated, key, value, kind, field, number in _FIELD.findall(body):
        if key:
            entry = message.nested_type.add(name=f"{field.title()}Entry")
            entry.options.map_entry = True
            add_field(entry, key, "key", 1)
            add_field(entry, value, "value", 2)
            kind = f"{name}.{entry.name}"
        add_field(message, kind, field, int(number), bool(repeated or key))
    if group := re.match(r"\s*oneof (\w+)", body):
        message.oneof_decl.add(name=group[1])
        for member in message.field:
            member.oneof_index = 0


def _build(text: str) -> dict[str, Any]:
    file = FileDescriptorProto(name="inference.proto", package="inference", syntax="proto3")
    for keyword, name, body in _BLOCK.findall(re.sub("//.*", "", text)):
        if keyword == "message":
            _add_message(file, name, body)
        else:
            values = file.enum_type.add(name=name).value
            for label, number in re.findall(r"(\w+) = (\d+);", body):
                values.add(name=label, number=int(number))
    built = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(kind) for name, kind in built.message_types_by_name.items()}


_TEXT = files("inferlane_gateway.protocols.oip").joinpath("inference.proto").read_text(encoding="utf-8")
MESSAGES = _build(_TEXT)
# For each method, the classes of its request and its response.
METHODS = {
    name: (MESSAGES[request], MESSAGES[response])
    for name, request, response in re.findall(
        r"rpc (\w+)\((?:stream )?(\w+)\) returns \((?:stream )?(\w+)", _TEXT
    )
}
