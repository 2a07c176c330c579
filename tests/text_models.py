"""Test models written in ONNX's text syntax."""

import onnx
from onnx import parser

from tests.onnx_check import check_model, make_model


def text_model(text, feeds, outputs="y", *, opset=20, sizes="static"):
    """A model of the nodes in `text`.

    `sizes` is "static", "symbolic" (each has a name of its own) or "shared" (equal ones share it).
    """
    nodes = parser.parse_graph(f"g () => () {{ {text} }}").node
    model = make_model(nodes, feeds, outputs.split(), opset=opset, symbolic=sizes != "static")
    for value in model.graph.input if sizes == "shared" else ():
        for dim, size in zip(
            value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True
        ):
            if dim.dim_param:
                dim.dim_param = f"n{size}"
    return model


def check_text(text, feeds, outputs="y", *, opset=20, wrt=None):
    """Check first derivatives for each kind of size, and second ones for unrelated sizes."""
    for sizes, order in (("static", 1), ("shared", 1), ("symbolic", 2)):
        model = text_model(text, feeds, outputs, opset=opset, sizes=sizes)
        check_model(model, feeds, order=order, wrt=wrt)


def operators(graph):
    """The type of every node, those of subgraphs included."""
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from operators(attribute.g)


def parse(text, opset=20):
    """A whole model, from its graph and local functions."""
    imports = f'"": {opset}, "local": 1, "com.microsoft": 1'
    return parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
