"""Turns scikit-learn's list of {class: probability} maps back into the tensor it was made from."""

from inferlane_worker.models.files.protos import ModelProto, declare_floats


def remove_zipmaps(proto: ModelProto) -> bool:
    """Replace each ZipMap that feeds only an output. The output keeps its name, with one column per class."""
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
        node.op_type, node.domain = "Identity", ""
        node.ClearField("attribute")
        for value in (*graph.value_info, *outputs.values()):
            if value.name in names:
                declare_floats(value, ["N", classes])
        changed = True
    if changed and not any(entry.domain in ("", "ai.onnx") for entry in proto.opset_import):
        proto.opset_import.add(domain="", version=9)
    return changed
