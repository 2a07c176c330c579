"""Running a node in another element type, between casts.

Each caller has its own policy for which nodes and types to choose. It names them by value with
`widen_values`, or by the operator's type parameters with `retype_parameters`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir
from onnx_ir import DataType, Node, TensorType, Value

from ortgrad.graph import notes
from ortgrad.graph.builder import Builder, type_names
from ortgrad.graph.values import attribute, constant, opset

Cast = Callable[[Builder, Value, DataType], Value]


def widen_values(
    op: Builder,
    node: Node,
    is_narrow: Callable[[Value], bool],
    dtype: DataType = DataType.FLOAT,
    cast: Cast = Builder.cast,
) -> list[Value]:
    """Compute the node with `dtype` for each input and output that `is_narrow` accepts.

    The node may be of any domain. The results have their original types.
    """
    input_types, output_types = (
        [dtype if x is not None and is_narrow(x) else None for x in values]
        for values in (node.inputs, node.outputs)
    )
    return _between_casts(op, node, input_types, output_types, cast)


def retype_parameters(
    op: Builder, node: Node, types: Mapping[str, DataType], cast: Cast = Builder.cast
) -> list[Value]:
    """Compute a standard node with `types` for its type parameters, such as "T".

    The results have their original types.
    """
    input_types, output_types = (
        list(map(types.get, type_names(node.op_type, opset(node), len(values), kind)))
        for kind, values in (("inputs", node.inputs), ("outputs", node.outputs))
    )
    return _between_casts(op, node, input_types, output_types, cast)


def cast_or_fold(op: Builder, x: Value, dtype: DataType) -> Value:
    """A cast that keeps a scalar constant a constant, which a GPU kernel can read on the host."""
    data = constant(x)
    return op.const(data, dtype) if data is not None and data.size == 1 else op.cast(x, dtype)


def _between_casts(
    op: Builder,
    node: Node,
    input_types: Sequence[DataType | None],
    output_types: Sequence[DataType | None],
    cast: Cast,
) -> list[Value]:
    """Emit a copy of the node in these types, and cast its results back. None keeps a type."""
    operands = [
        x if x is None or dtype is None else cast(op, x, dtype)
        for x, dtype in zip(node.inputs, input_types, strict=True)
    ]
    (copy,) = op.copy([node], {})
    for position, x in enumerate(operands):
        copy.replace_input_with(position, x)
    if node.op_type == "ConstantOfShape" and (fill_type := output_types[0]):
        fill = attribute(node, "value").numpy().astype(fill_type.numpy())
        copy.attributes.add(ir.AttrTensor("value", ir.tensor(fill)))
    results = []
    for new, old, dtype in zip(copy.outputs, node.outputs, output_types, strict=True):
        if dtype is not None and old.dtype not in (None, dtype):
            # What was known of the elements holds only for the original type.
            new.type, new.const_value = TensorType(dtype), None
            notes.SYMBOLIC_VALUE.set(new, None)
            new = op.cast_like(new, old)
        results.append(new)
    return results
