"""Replacing the nodes that the runtime has no kernel for, with no loss of precision."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Graph, Node, TensorType, Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder, schema, type_names
from ortgrad.graph.functions import expand, rewrite
from ortgrad.graph.sizes import maximum
from ortgrad.graph.values import (
    INT64_MAX,
    IR_VERSION,
    OPSET,
    attribute,
    attributes,
    dtype,
    inputs,
    opset,
    rank,
    source,
)
from ortgrad.graph.windows import as_sizes, with_shape
from ortgrad.ops import elementary, special
from ortgrad.ops.scans import parallel_scan
from ortgrad.passes.simplify import Rule, reduction_axes
from ortgrad.passes.upgrade import upgrade
from ortgrad.passes.widening import cast_or_fold, retype_parameters

# Tells whether the runtime can load a serialized model of one node.
HasKernel = Callable[[bytes], bool]

_INTEGERS = (DataType.INT32, DataType.INT64, DataType.DOUBLE)
# For each type, the types that hold all its values. float64 has none, so it is never narrowed.
_WIDER: dict[DataType, tuple[DataType, ...]] = {
    DataType.FLOAT16: (DataType.FLOAT,),
    DataType.BFLOAT16: (DataType.FLOAT,),
    DataType.BOOL: (DataType.UINT8, *_INTEGERS),
    DataType.UINT8: _INTEGERS,
    DataType.INT8: _INTEGERS,
    DataType.INT16: _INTEGERS,
    DataType.INT32: _INTEGERS[1:],
}


def _unary(function: Callable[[Builder, Value], Value]) -> Rule:
    return lambda op, node: function(op, inputs(node)[0])


def _in_double(function: Callable[[Builder, Value], Value]) -> Rule:
    """A rule that computes the formula in float64, whose range its intermediates need."""
    return _unary(lambda op, x: op.cast_like(function(op, op.cast(x, DataType.DOUBLE)), x))


def int64_arg_extremum(op: Builder, node: Node) -> Any:
    """ArgMax or ArgMin of int64, for builds of ONNX Runtime that have no such kernel."""
    x = inputs(node)[0]
    if x.dtype != DataType.INT64:
        return None
    best = op.emit(node.op_type.replace("Arg", "Reduce"), x, [attribute(node, "axis", 0)])
    return op.ArgMax(op.cast(op.Equal(x, best), DataType.FLOAT), **attributes(node))


# These are used in preference to ONNX's function bodies, whose constants are float32.
_DECOMPOSITIONS: dict[str, Rule] = {
    "Acos": _in_double(elementary.acos),
    "Acosh": _in_double(elementary.acosh),
    "ArgMax": int64_arg_extremum,
    "ArgMin": int64_arg_extremum,
    "Asin": _in_double(elementary.asin),
    "Asinh": _in_double(elementary.asinh),
    "Atan": _in_double(elementary.atan),
    "Atanh": _in_double(elementary.atanh),
    "ConvTranspose": lambda op, n: _conv_transpose(op, n),
    "Cos": _unary(elementary.cos),
    "Cosh": _in_double(elementary.cosh),
    "Erf": _unary(special.erf),
    "Gelu": lambda op, n: _gelu(op, n),
    "Gemm": lambda op, n: _gemm(op, n),
    "HardSwish": _unary(lambda op, x: x * op.Clip(x + 3, 0, 6) / 6),
    "Mean": lambda op, n: op.Sum(*n.inputs) / len(n.inputs),
    "MeanVarianceNormalization": lambda op, n: _mean_variance_normalization(op, n),
    "Pad": lambda op, n: _pad(op, n),
    "ReduceL2": lambda op, n: op.Sqrt(op.ReduceSumSquare(*n.inputs, **attributes(n))),
    "ReduceProd": lambda op, n: _reduce_prod(op, n),
    "Relu": _unary(lambda op, x: op.Max(x, 0)),
    "Sinh": _in_double(elementary.sinh),
    "Softplus": _unary(elementary.softplus),
    "Tan": _in_double(elementary.tan),
}


def legalize(graph: Graph, has_kernel: HasKernel) -> None:
    """Widen or decompose each standard node that has no kernel, or raise UnsupportedError."""
    legal = functools.partial(_replacement, _cached(has_kernel))
    for body in walk.all_graphs(graph):
        op = Builder(body)
        for node in body:
            if not node.domain and node.op_type not in ("Constant", "If", "Loop", "Scan"):
                _ = rewrite(op, node, upgrade) or rewrite(op, node, legal)
    walk.prune(graph)


def _cached(has_kernel: HasKernel) -> Callable[[Node, dict[str, DataType]], bool]:
    """A cached test of whether a node has a kernel for the given type parameters."""
    answers: dict[Any, bool] = {}

    def runs(node: Node, types: dict[str, DataType]) -> bool:
        key = node.op_type, opset(node), repr(attributes(node)), *types.items()
        if key not in answers:
            answers[key] = has_kernel(single_node_model(node, types))
        return answers[key]

    return runs


def single_node_model(node: Node, types: Mapping[str, DataType]) -> bytes:
    """A serialized model of just this node, with no shapes and `types` for its type parameters."""

    def placeholders(kind: str) -> list[Any]:
        values = getattr(node, kind)
        names = type_names(node.op_type, opset(node), len(values), kind)
        omitted = None if kind == "inputs" else Value(name="")
        return [
            Value(name=f"{kind}{i}", type=TensorType(types[name]) if name in types else x.type)
            if x is not None and x.name
            else omitted
            for i, (name, x) in enumerate(zip(names, values, strict=True))
        ]

    operands, results = placeholders("inputs"), placeholders("outputs")
    settings = list(node.attributes.values())
    if node.op_type == "ConstantOfShape":
        settings = [ir.AttrTensor("value", ir.tensor(np.zeros(1, types["T2"].numpy())))]
    graph = Graph(
        [x for x in operands if x is not None],
        [y for y in results if y.name],
        nodes=[Node("", node.op_type, operands, settings, outputs=results, name="node")],
        opset_imports={"": max(opset(node), OPSET)},
        name="specimen",
    )
    return ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)).SerializeToString()


def _replacement(runs: Callable[..., bool], op: Builder, node: Node) -> Any:
    """A replacement for a node with no kernel: in a wider type, or else in other operators."""
    if not schema(node.op_type, opset(node)) or any(x and x.type is None for x in node.inputs):
        return None  # Without a schema and types, only loading the whole graph can tell.
    types = type_parameters(node)
    if runs(node, types):
        return None
    for wider in _widenings(types) if node.op_type != "Cast" else ():
        if runs(node, wider):
            return retype_parameters(op, node, wider, cast_or_fold)
    if (results := _DECOMPOSITIONS.get(node.op_type, expand)(op, node)) is not None:
        return results
    kinds = " and ".join(dict.fromkeys(kind.name.lower() for kind in types.values()))
    raise UnsupportedError(f"ONNX Runtime has no {node.op_type} for {kinds}", source(node))


def type_parameters(node: Node) -> dict[str, DataType]:
    """The element type that each of the node's type parameters, such as "T", stands for."""
    types: dict[str, DataType] = {}
    for kind, values in (("inputs", node.inputs), ("outputs", node.outputs)):
        names = type_names(node.op_type, opset(node), len(values), kind)
        for name, value in zip(names, values, strict=True):
            if value is not None and isinstance(value.type, TensorType):
                types.setdefault(name, value.type.dtype)
    return types


def _widenings(types: dict[str, DataType]) -> Iterator[dict[str, DataType]]:
    """Candidate types: each type widened in all its parameters, then in one at a time."""
    for narrow in dict.fromkeys(types.values()):
        for wide in _WIDER.get(narrow, ()):
            yield {name: wide if kind == narrow else kind for name, kind in types.items()}
            yield from ({**types, name: wide} for name in types if types[name] == narrow)


def _reduce_prod(op: Builder, node: Node) -> Any:
    """ReduceProd as the last element of a running product. A leading 1 covers an empty axis."""
    x, axes = inputs(node)[0], reduction_axes(node)
    if axes is None:
        return None
    for axis in (axis % rank(x) for axis in axes):
        sizes = [1 if i == axis else size for i, size in enumerate(op.sizes(x))]
        factors = op.Concat(op.full(sizes, 1, dtype(x)), x, axis=axis)
        products = parallel_scan(op, factors, axis, lambda op, a, b: op.Mul(a, b))
        x = with_shape(op.Gather(products, [-1], axis=axis), sizes)
    return op.Identity(x) if attribute(node, "keepdims", 1) or not axes else op.Squeeze(x, axes)


def _gelu(op: Builder, node: Node) -> Any:
    x = inputs(node)[0]
    if attribute(node, "approximate") == "tanh":
        cubic = x + op.Pow(x, 3) * 0.044715
        step = op.Tanh(cubic * math.sqrt(2 / math.pi))
    else:
        step = op.Erf(x * math.sqrt(0.5))
    return x * 0.5 * (step + 1)


def _gemm(op: Builder, node: Node) -> Any:
    (a, b, bias), settings = inputs(node, 3), attributes(node)
    a, b = (op.Transpose(x) if settings.get(f"trans{n}") else x for n, x in (("A", a), ("B", b)))
    y = op.MatMul(a, b) * settings.get("alpha", 1)
    return y if bias is None else y + bias * settings.get("beta", 1)


def _conv_transpose(op: Builder, node: Node) -> Any:
    """A ConvTranspose with asymmetric pads, as an unpadded one and a crop."""
    settings = attributes(node)
    pads = settings.pop("pads", [])
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if before == after or "output_shape" in settings:
        return None
    unpadded = op.ConvTranspose(*node.inputs, **settings)
    return op.Slice(unpadded, before, [-n or INT64_MAX for n in after], list(range(-len(after), 0)))


def _mean_variance_normalization(op: Builder, node: Node) -> Any:
    """MeanVarianceNormalization in two passes, since ONNX's body loses a small variance."""
    x, axes = inputs(node)[0], attribute(node, "axes", [0, 2, 3])
    centred = x - op.ReduceMean(x, axes)
    return centred / (op.Sqrt(op.ReduceMean(centred * centred, axes)) + 1e-09)


def _pad(op: Builder, node: Node) -> Any:
    """Constant padding as a Concat for each axis, and other modes as a Gather by padded indices."""
    x, pads, fill, axes = inputs(node, 4)
    mode = attribute(node, "mode", "constant")
    if axes is not None or (mode != "constant" and x.dtype == DataType.DOUBLE):
        return None
    amounts, fill = as_sizes(op, pads, 2 * rank(x)), fill or op.cast_like(0, x)
    for axis, ends in enumerate(zip(amounts[: rank(x)], amounts[rank(x) :], strict=True)):
        if all(end == 0 for end in ends):
            continue
        sizes, (left, right) = op.sizes(x), ends
        if mode == "constant":
            shapes = ([*sizes[:axis], maximum(end, 0), *sizes[axis + 1 :]] for end in ends)
            before, after = (op.Expand(fill, shape) for shape in shapes)
            x, start = op.Concat(before, x, after, axis=axis), maximum(-left, 0)
            x = op.Slice(x, [start], [start + sizes[axis] + left + right], [axis])
        else:
            positions = op.Pad(op.cast(op.arange(sizes[axis]), DataType.DOUBLE), ends, mode=mode)
            x = op.Gather(x, op.cast(positions, DataType.INT64), axis=axis)
        with_shape(x, [*sizes[:axis], sizes[axis] + left + right, *sizes[axis + 1 :]])
    return x
