"""Turns scikit-learn's list of {class: probability} maps back into the tensor it was made from."""

from onnx import ModelProto, TensorProto, helper


def remove_zipmaps(proto: ModelProto) -> bool:
    """Replace each ZipMap that feeds only an output. The output keeps its name; columns follow the classes."""
    graph = proto.graph
    outputs = {value.name: value for value in graph.output}
    changed = False
    for node in graph.node:
        if (node.domain, node.op_type) != ("ai.onnx.ml", "ZipMap") or not node.output:
            continue
        # Some converters put Identity nodes between the ZipMap and the output.
        names, only_renamed = {node.output[0]}, True
        for later in graph.node:
            if names.intersection(later.input):
                only_renamed &= later.op_type == "Identity"
                names.update(later.output)
        if not only_renamed:
            continue
        classes = sum(len(attribute.ints) + len(attribute.strings) for attribute in node.attribute)
        shape = helper.make_tensor(f"{node.output[0]}/shape", TensorProto.INT64, [2], [-1, classes])
        graph.initializer.append(shape)
        if proto.ir_version < 4:
            graph.input.append(helper.make_tensor_value_info(shape.name, TensorProto.INT64, [2]))
        node.CopyFrom(helper.make_node("Reshape", [node.input[0], shape.name], node.output, node.name))
        for value in (*graph.value_info, *outputs.values()):
            if value.name in names:
                value.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, ["N", classes]))
        changed = True
    if changed:
        _allow_reshape(proto)
    return changed


def _allow_reshape(proto: ModelProto) -> None:
    """Reshape takes its target as an input from opset 5; exports that use only ai.onnx.ml state less."""
    standard = [entry for entry in proto.opset_import if entry.domain in ("", "ai.onnx")]
    if not standard:
        proto.opset_import.append(helper.make_opsetid("", 9))
    for entry in standard:
        entry.version = max(entry.version, 7)
