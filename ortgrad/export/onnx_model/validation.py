"""Copying and validating an ONNX model, so that a malformed one fails early and clearly."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from ortgrad.errors import OrtgradError
from ortgrad.export.onnx_model.serialization import from_proto
from ortgrad.graph import walk
from ortgrad.graph.builder import schema
from ortgrad.graph.values import attribute, source

MAX_NESTING = 16
MAX_NODES = 2_000_000
TOO_DEEP = (
    f"nests its subgraphs or local functions more than {MAX_NESTING} deep, which is ortgrad's limit"
)


def valid_copy(given: onnx.ModelProto | ir.Model) -> ir.Model:
    """Validate the model, and return a sorted copy to change. It shares the tensors' data."""
    if not isinstance(given, onnx.ModelProto | ir.Model):
        raise TypeError(
            f"Expected an onnx.ModelProto or an onnx_ir.Model, not {type(given).__name__}. "
            "Read a file with onnx.load first."
        )
    model = _deserialized(given) if isinstance(given, onnx.ModelProto) else given
    _check_size(model)
    if model is given:
        model = independent_copy(given)
    _validate(model)
    _detach_constants(model)
    return model


def independent_copy(model: ir.Model) -> ir.Model:
    """Copy a model with its notes. The copy shares only the tensors' data.

    onnx-ir 1.2's `Model.clone` drops the model's own notes. It also shares each Constant's tensor,
    which is renamed whenever either copy renames that Constant's output.
    """
    result = model.clone()
    result.meta.update(model.meta)
    for node in result.graph.all_nodes():
        data = node.outputs[0].const_value if node.op_type == "Constant" else None
        if isinstance(data, ir.Tensor | ir.LazyTensor) and data is attribute(node, "value"):
            node.outputs[0].const_value = data = copy.copy(data)
            node.attributes.add(ir.AttrTensor("value", data))
    return result


def _detach_constants(model: ir.Model) -> None:
    """Wrap each Constant's tensor, since onnx-ir 1.2 would rename the user's own on reading it."""
    for node in model.graph.all_nodes():
        data = attribute(node, "value") if node.op_type == "Constant" else None
        if isinstance(data, ir.serde.TensorProtoTensor | ir.Tensor):
            node.attributes.add(ir.Attr("value", ir.AttributeType.TENSOR, walk.unnamed(data)))
            node.outputs[0].const_value = None


def _deserialized(proto: onnx.ModelProto) -> ir.Model:
    if not proto.HasField("graph"):
        raise OrtgradError("The model is empty: it has no graph.")
    bodies = [proto.graph, *proto.functions]
    for _ in range(MAX_NESTING + 1):  # Deserialisation is recursive, so check the depth first.
        attributes = (
            attribute for body in bodies for node in body.node for attribute in node.attribute
        )
        bodies = [attribute.g for attribute in attributes if attribute.HasField("g")]
    if bodies:
        raise OrtgradError(f"The model {TOO_DEEP}.")
    try:
        return from_proto(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise OrtgradError(f"The model is not valid ONNX: {str(cause)[:300]}") from error


def _validate(model: ir.Model) -> None:
    imports = model.opset_imports
    if "ai.onnx" in imports:
        imports[""] = imports.pop("ai.onnx")
    if imports.get("", 0) > onnx.defs.onnx_opset_version():
        raise OrtgradError(
            f"The model is written in opset {imports['']}, but onnx {onnx.__version__} knows none "
            f"after {onnx.defs.onnx_opset_version()}. Run `pip install -U onnx`."
        )
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        try:
            body.sort()
        except ValueError as error:
            raise OrtgradError("The model's graph has a cycle, so it is not valid ONNX.") from error
        if fault := next(_faults(body, model), None):
            raise OrtgradError(f"The model is not valid ONNX: {fault}.")


def _check_size(model: ir.Model) -> None:
    """Refuse a model that is too deep or too large. A recursive function counts as too deep."""

    @functools.cache
    def count(graph: ir.Graph, depth: int) -> int:
        if depth > MAX_NESTING:
            raise OrtgradError(f"The model {TOO_DEEP}.")
        called = (model.functions.get(node.op_identifier()) for node in graph)
        bodies = [body for node in graph for body in walk.subgraphs(node)]
        bodies += [function.graph for function in called if function is not None]
        return len(graph) + sum(count(body, depth + 1) for body in bodies)

    if count(model.graph, 0) > MAX_NODES:
        raise OrtgradError(
            f"With its local functions written out, the model has over {MAX_NODES:,} nodes, "
            "which is ortgrad's limit."
        )


def _faults(top: ir.Graph, model: ir.Model) -> Iterator[str]:
    version = top.opset_imports.get("", model.opset_imports.get(""))
    for graph in walk.all_graphs(top):
        for value in filter(_is_undefined, graph.outputs):
            yield f"nothing makes its output {value.name!r}"
        for node in graph:
            for read in filter(_is_undefined, node.inputs):
                yield f"{source(node)} reads {read and read.name!r}, which nothing makes"
            if not node.domain and node.op_identifier() not in model.functions:
                yield from _against_schema(node, version)


def _is_undefined(value: ir.Value | None) -> bool:
    if value is None or not value.name or value.producer() is not None:
        return False
    return not (value.is_graph_input() or value.is_initializer())


def _against_schema(node: ir.Node, version: int | None) -> Iterator[str]:
    if version is None:
        yield "it declares no opset"
    # Runtimes add operators without a schema.
    elif (formal := schema(node.op_type, version)) is not None:
        if not formal.min_input <= len(node.inputs) <= formal.max_input:
            yield f"{source(node)} cannot take {len(node.inputs)} inputs"
        if not formal.min_output <= len(node.outputs) <= formal.max_output:
            yield f"{source(node)} cannot give {len(node.outputs)} outputs"
        for name, entry in formal.attributes.items():
            if entry.required and name not in node.attributes:
                yield f"{source(node)} lacks its attribute {name!r}"
