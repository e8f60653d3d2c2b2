"""Turns scikit-learn's list of {class: probability} maps back into the tensor it was made from."""

from onnx import ModelProto, TensorProto, helper


def remove_zipmaps(proto: ModelProto) -> bool:
    """Replace each ZipMap that feeds only an output. The output keeps its name, with a column a class."""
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
        node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
        for value in (*graph.value_info, *outputs.values()):
            if value.name in names:
                value.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, ["N", classes]))
        changed = True
    if changed and not any(entry.domain in ("", "ai.onnx") for entry in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid("", 9))
    return changed
