"""Operators that are defined by a body of other operators, and replacing a node in its graph.

Our operators and ONNX Runtime's have bodies in Python. ONNX's own have function bodies.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import onnx
import onnx_ir as ir
from onnx_ir import Node, Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph import inference, notes
from ortgrad.graph.arithmetic import building
from ortgrad.graph.builder import Builder, schema
from ortgrad.graph.shape_rules import has_shape_rule, shape_rule
from ortgrad.graph.values import DOMAIN, attributes, opset, source
from ortgrad.graph.walk import copy_value, fresh_name, remove

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"

Results = Value | Sequence[Value]
Body = TypeVar("Body", bound=Callable[..., Results])
_BODIES: dict[tuple[str, str], Callable[..., Results]] = {}
_STOCK: set[tuple[str, str]] = set()


def operator(body: Callable[..., Results]) -> Callable[..., Any]:
    """Define an operator of the `ortgrad` domain by its body in standard operators.

    `def stop_gradient(op, x)` defines StopGradient, and calling it emits one such node. Inputs are
    positional and attributes are keyword-only. The node stays whole until lowering, so it can have
    a gradient template or a faster kernel. With no template, its body is differentiated.
    """
    op_type = body.__name__.title().replace("_", "")
    _BODIES[DOMAIN, op_type] = body

    @functools.wraps(body)
    def emit(op: Builder, *inputs: Any, **attrs: Any) -> Any:
        node = op.node(op_type, inputs, attrs, DOMAIN)
        results = _trace_body(op.subgraph(), node)
        node.resize_outputs(len(results))
        for i, (output, result) in enumerate(zip(node.outputs, results, strict=True)):
            output.name = f"{node.name}:{i}"
            output.type, output.shape = result.type, result.shape
        return node.outputs[0] if len(results) == 1 else tuple(node.outputs)

    return emit


def register_body(op_type: str, domain: str, *, stock: bool = False) -> Callable[[Body], Body]:
    """Give another domain's operator a body, `body(op, *inputs, **attributes)`, in standard ONNX.

    The body returns every output that the operator can have. With no template, the body is
    differentiated. Lowering replaces the node by the body, unless `stock` says that the standard
    build of ONNX Runtime has a kernel for the operator.
    """

    def register(body: Body) -> Body:
        _BODIES[domain, op_type] = body
        if stock:
            _STOCK.add((domain, op_type))
        if not has_shape_rule(op_type, domain):
            shape_rule(op_type, domain)(infer_from_body)
        return body

    return register


def bodies() -> list[tuple[str, str]]:
    """The domain and name of each operator that has a body written in Python."""
    return sorted(_BODIES)


def needs_lowering(node: Node) -> bool:
    """Whether stock ONNX Runtime can run this node only through its body."""
    key = node.domain, node.op_type
    return key in _BODIES and key not in _STOCK


def _trace_body(scratch: Builder, node: Node) -> tuple[Value, ...]:
    """Run the body on placeholders, to learn the number, types and shapes of the results."""
    placeholders = [None if value is None else copy_value(value) for value in node.inputs]
    scratch.symbols = {}  # The scratch nodes must not consume the real graph's size inputs.
    with building(scratch):
        return as_tuple(
            _BODIES[node.domain, node.op_type](scratch, *placeholders, **attributes(node))
        )


def infer_from_body(node: Node) -> None:
    results = _trace_body(Builder(ir.Graph((), (), nodes=())), node)
    for output, result in zip(node.outputs, results, strict=False):
        if result is not None:
            output.type, output.shape = result.type, result.shape


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, list | tuple) else (results,)


def expand(op: Builder, node: Node) -> Results | None:
    """Emit the node's body, if it has one."""
    if body := _BODIES.get((node.domain, node.op_type)):
        with building(op):
            results = body(op, *node.inputs, **attributes(node))
        for value in node.outputs[len(as_tuple(results)) :]:
            if value.uses() or value.is_graph_output():
                raise UnsupportedError(f"its output {value.name!r} is not supported")
        return results
    function = _standard_function(node)
    if function is None:
        return None
    formal = schema(node.op_type, opset(node), node.domain)
    assert formal is not None
    defaults = {
        name: ir.serde.deserialize_attribute(entry.default_value)
        for name, entry in formal.attributes.items()
        if entry.default_value.name
    }
    settings = {**defaults, **node.attributes}
    mapping: dict[Any, Any] = dict.fromkeys(function.inputs)
    mapping.update(zip(function.inputs, node.inputs, strict=False))
    for inner in op.copy(function, mapping):
        inner.version = function.opset_imports.get(inner.domain)
        notes.SOURCE.set(inner, op.source)
        for name, entry in list(inner.attributes.items()):
            if entry.is_ref():
                del inner.attributes[name]
                if actual := settings.get(str(entry.ref_attr_name)):
                    inner.attributes[name] = ir.Attr(name, actual.type, actual.value)
        inference.infer(inner)
    return [mapping[value] for value in function.outputs]


def _standard_function(node: Node) -> ir.Function | None:
    formal: Any = schema(node.op_type, opset(node), node.domain)
    if formal is None:
        return None
    proto = onnx.FunctionProto()
    if formal.has_context_dependent_function:
        types = [
            onnx.TypeProto() if value is None else ir.serde.serialize_value(value).type
            for value in node.inputs
        ]
        proto.ParseFromString(
            formal.get_context_dependent_function_with_opset_version(
                min(formal.context_dependent_function_opset_versions),
                ir.serde.serialize_node(node).SerializeToString(),
                [entry.SerializeToString() for entry in types],
            )
        )
    elif formal.has_function:
        version = min(formal.function_opset_versions)
        proto.ParseFromString(formal.get_function_with_opset_version(version))
    del proto.output[len(node.outputs) :]  # The body makes no output that the node omits.
    return ir.serde.deserialize_function(proto) if proto.node else None


def rewrite(op: Builder, node: Node, rule: Callable[[Builder, Node], Any]) -> bool:
    """Replace the node by the values that `rule` returns, if any. Return whether it was replaced.

    The new nodes are inserted after the old one, so a loop over the graph visits them next.
    """
    saved = op.cursor, op.source
    op.cursor, op.source = node, source(node)
    with building(op):
        results = rule(op, node)
    if results is not None:
        for old, new in zip(node.outputs, as_tuple(results), strict=False):
            if new is not None:
                _substitute(op, old, new)
        remove(node)
    op.cursor, op.source = saved
    return results is not None


def _substitute(op: Builder, old: Value, new: Value) -> None:
    if old.is_graph_output():
        # A graph output keeps its name, and needs a producer in this graph that serves no other.
        if new.producer() is None or new.graph is not op.graph or new.is_graph_output():
            new = op.Identity(new)
        new.name, old.name = old.name, fresh_name("replaced")
    if new.producer() is not None:
        op.like(new, old)
        new.type = new.type or old.type
        if new.name == notes.NAME.of(old):
            notes.NAME.set(new, new.name)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def optional_output(node: Node, position: int) -> Value:
    """Return an optional output of the node, after adding it if the node omits it."""
    if position >= len(node.outputs) or not node.outputs[position].name:
        known = [(value, value.shape) for value in node.outputs if value.shape is not None]
        node.resize_outputs(max(position + 1, len(node.outputs)))
        for value in node.outputs:
            value.name = value.name or fresh_name(node.op_type)
        inference.infer(node)
        for value, shape in known:
            value.shape = shape
    return node.outputs[position]
