"""Static facts about values and nodes: shapes, types, constants, attributes and producers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Node, Value

from ortgrad.errors import Source, UnsupportedError
from ortgrad.graph import notes

Dim = int | ir.SymbolicDim

DOMAIN = "ortgrad"
# The opset with the best kernel coverage that every supported ONNX Runtime loads.
OPSET = 20
IR_VERSION = 10
HALF = (DataType.FLOAT16, DataType.BFLOAT16)
INT64_MAX = 2**63 - 1


def tensor(name: str, dtype: DataType | None, shape: Sequence[Dim] | ir.Shape | None) -> Value:
    """Make a value with no producer, to be a graph's input."""
    return Value(
        name=name,
        type=None if dtype is None else ir.TensorType(dtype),
        shape=None if shape is None else ir.Shape(shape),
    )


def _error_name(value: Value) -> str:
    """Name a value in an error message, by its nearest ancestor that is in the user's model."""
    queue = [value]
    for x in queue:
        if name := notes.NAME.of(x):
            return repr(name) if x is value else f"a value computed from {name!r}"
        if len(queue) < 1000 and (node := x.producer()):
            operands = (other for other in node.inputs if other is not None)
            queue += sorted(operands, key=lambda other: other.shape is not None)
    return "one of its operands" if str(value.name).startswith("ortgrad/") else repr(value.name)


def dims(value: Value) -> tuple[Dim, ...]:
    if value.shape is None:
        raise UnsupportedError(
            f"the rank of {_error_name(value)} is unknown", remedy="Declare its shape in the model."
        )
    return value.shape.dims


def rank(value: Value) -> int:
    return len(dims(value))


def dtype(value: Value) -> DataType:
    if value.dtype is None:
        raise UnsupportedError(
            f"the type of {_error_name(value)} is unknown", remedy="Declare its type in the model."
        )
    return value.dtype


def is_float(value: Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def same_shape(a: Value, b: Value) -> bool:
    """Whether the shapes are provably equal. Inference keeps dimensions named and canonical."""
    return a.shape is not None and b.shape is not None and a.shape.dims == b.shape.dims


def constant(value: Value | None) -> np.ndarray | None:
    """The value's data, if it is fixed. A float initializer is a weight, which may change."""
    if value is None or value.const_value is None:
        return None
    if value.is_initializer() and is_float(value):
        return None
    return value.const_value.numpy()


def scalar(value: Value | None) -> Any:
    """The Python number that a one-element constant holds, or None."""
    data = constant(value)
    return data.item() if data is not None and data.size == 1 else None


def symbolic_value(value: Value) -> list[Dim] | None:
    """The symbolic elements of a shape-like value."""
    return notes.SYMBOLIC_VALUE.of(value)


def attribute(node: Node, name: str, default: Any = None) -> Any:
    attr = node.attributes.get(name)
    if attr is None:
        return default
    return list(attr.value) if isinstance(attr.value, tuple) else attr.value


def attributes(node: Node) -> dict[str, Any]:
    return {name: attribute(node, name) for name in node.attributes}


def inputs(node: Node, count: int | None = None) -> list[Any]:
    """The node's first `count` inputs (by default all), with None for any that are omitted."""
    return [*node.inputs, *[None] * ((count or 0) - len(node.inputs))][:count]


def integers(node: Node, name: str, position: int) -> list[int] | Value | None:
    """Read a list of integers that is an attribute in some opsets and an input in later ones.

    The result is a value only if the list is not known until run time.
    """
    if name in node.attributes:
        return attribute(node, name)
    value = inputs(node, position + 1)[position]
    if value is not None and value.shape == [0]:
        return []
    data = constant(value)
    return value if data is None else data.reshape(-1).tolist()


def produced_by(value: Value | None, *op_types: str) -> Node | None:
    """The value's producer, if it is one of these standard or `ortgrad` operators."""
    node = None if value is None else value.producer()
    if node is not None and node.op_type in op_types and node.domain in ("", DOMAIN):
        return node
    return None


def opset(node: Node) -> int:
    """The opset version of the node, in its own domain."""
    return node.version or (1 if node.domain else OPSET)


def operator_name(node: Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def source(node: Node) -> Source:
    return notes.SOURCE.of(node) or Source(
        operator_name(node), f"node {node.name!r}" if node.name else ""
    )


def describe(value: Value) -> str:
    name = value.dtype.name.lower() if value.dtype else "?"
    return f"{name}{'[?]' if value.shape is None else value.shape}"


def look_through(value: Value, *op_types: str) -> Value:
    """Follow first inputs back through every node of these types."""
    while node := produced_by(value, *op_types):
        value = inputs(node)[0]
    return value
