"""Turn the ONNX model of one image into one that takes a batch, and loops over its images."""

import json
from typing import TYPE_CHECKING

from maskrcnn_benchmark.utils.imports import import_extra

if TYPE_CHECKING:
    from onnx import ModelProto

_LOOP = """
batch ({type}[batch, height, width, {channels}] images, int64[batch, 2] sizes)
    => (int64[detections] image_indices)
{{
    batch_shape = Shape <end = 1> (images)
    batch_count = Squeeze (batch_shape)
    {empty}
    {gathered} = Loop (batch_count, , {starts}) <body = one_image (
        int64 batch_index, bool batch_goes_on, {before}
    ) => (bool batch_still_goes_on, {after}) {{
        batch_still_goes_on = Identity (batch_goes_on)
        batch_corner = Constant <value_ints = [0, 0]> ()
        batch_size = Gather (sizes, batch_index)
        batch_padded = Gather (images, batch_index)
        image = Slice (batch_padded, batch_corner, batch_size)
        batch_rows = Shape (one_scores)
        one_image_indices = Expand (batch_index, batch_rows)
        {appended}
    }}>
    {joined}
}}
"""
_CUTTING_NODES = 5
"""How many of the loop's nodes cut an image out of the batch, and so precede the detector's."""
_MEANINGS = {
    "sizes": "int64 [batch, 2]: each image's height and width. The padding is not read.",
    "image_indices": "int64 [N]: the place in the batch of each row's image, ascending.",
}


def batched(single: "ModelProto") -> "ModelProto":
    """Return a model that takes a batch, and gives for each image the rows that `single` gives.

    The weights stay inside the loop, where onnxruntime can fuse them into its kernels.
    """
    onnx = import_extra("onnx", "export")
    (image,) = single.graph.input
    channels = image.type.tensor_type.shape.dim[-1].dim_value
    outputs = single.graph.output
    kinds = {value.name: value.type.tensor_type.elem_type for value in outputs}
    kinds["image_indices"] = onnx.TensorProto.INT64

    def type_name(kind: int) -> str:
        """Return the name that ONNX's text format has for an element type."""
        return str(onnx.TensorProto.DataType.Name(kind).lower())

    def for_each_output(text: str, separator: str = "\n") -> str:
        """Repeat `text` for each output, with its {name}, {kind} and {type} filled in."""
        parts = (text.format(name=n, kind=k, type=type_name(k)) for n, k in kinds.items())
        return separator.join(parts)

    graph = onnx.parser.parse_graph(
        _LOOP.format(
            type=type_name(image.type.tensor_type.elem_type),
            channels=channels,
            empty=for_each_output("no_{name} = SequenceEmpty <dtype = {kind}> ()"),
            starts=for_each_output("no_{name}", ", "),
            gathered=for_each_output("all_{name}", ", "),
            before=for_each_output("seq({type}[]) earlier_{name}", ", "),
            after=for_each_output("seq({type}[]) more_{name}", ", "),
            appended=for_each_output("more_{name} = SequenceInsert (earlier_{name}, one_{name})"),
            joined=for_each_output("{name} = ConcatFromSequence <axis = 0> (all_{name})"),
        )
    )
    (body,) = (node.attribute[0].g for node in graph.node if node.op_type == "Loop")
    for place, node in enumerate(single.graph.node, _CUTTING_NODES):
        body.node.insert(place, node)
        for names in body.node[place].input, body.node[place].output:
            names[:] = [f"one_{name}" if name in kinds else name for name in names]
    body.initializer.extend(single.graph.initializer)
    for place, value in enumerate(outputs):
        graph.output.insert(place, value)
    layout = f"[batch, height, width, {channels}], padded at the bottom and right."
    graph.input[0].doc_string = f"{layout} Each is: {image.doc_string}"
    for value in graph.input[1], graph.output[-1]:
        value.doc_string = _MEANINGS[value.name]
    proto = onnx.helper.make_model(
        graph,
        ir_version=single.ir_version,
        opset_imports=single.opset_import,
        producer_name=single.producer_name,
        producer_version=single.producer_version,
    )
    metadata = {entry.key: entry.value for entry in single.metadata_props}
    metadata["inputs"] = json.dumps({value.name: value.doc_string for value in graph.input})
    metadata["outputs"] = json.dumps({value.name: value.doc_string for value in graph.output})
    onnx.helper.set_model_props(proto, metadata)
    return proto
