"""The kernels to use on ONNX Runtime's CPU provider, where the standard form is slow or coarse."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx_ir import DataType, Graph, Node, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT, expand
from ortgrad.graph.sizes import product
from ortgrad.graph.values import (
    attribute,
    attributes,
    behind,
    constant,
    dims,
    inputs,
    integers,
    made_by,
    rank,
)
from ortgrad.graph.windows import shaped
from ortgrad.ops.activations import normal_cdf
from ortgrad.passes.lower import final
from ortgrad.passes.row_index import RowIndex, row_indices
from ortgrad.passes.simplify import RESHAPES, Rule
from ortgrad.passes.sparse_rows import carry_rows
from ortgrad.passes.split import estimated_size
from ortgrad.targets import providers
from ortgrad.targets.cpu.recurrent import guarded_layer

# Below this many elements, an If costs more than the slow kernel that it avoids.
_SMALL = 1024
_LARGE = 2**21
_GROUP = 16


def _is_small(x: Value) -> bool:
    return x.shape is not None and x.shape.is_static() and math.prod(x.shape.numpy()) <= _SMALL


def _if_finite(op: Builder, x: Value, fast: Callable[[Builder], Value], node: Node) -> Any:
    """`fast` where every element of `x` is finite, and the node's exact body otherwise."""
    if x.dtype != DataType.FLOAT or x.shape is None or _is_small(x):
        return None
    finite = op.Less(op.ReduceSumSquare(x, keepdims=0), math.inf)
    quick, exact = op.subgraph(), op.subgraph()
    body: Any = expand(exact, node)
    if made_by(body, "KeepWhere"):  # Or it would get a guard of its own.
        final(body)
    return op.If(finite, then_branch=quick.finish(fast(quick)), else_branch=exact.finish(body))


def _keep_where(op: Builder, node: Node) -> Any:
    """Where is 30 times slower than Mul on a mask with no pattern, but Mul keeps infinities."""
    x, mask = inputs(node)
    return _if_finite(op, x, lambda op: op.Mul(x, op.cast_like(mask, x)), node)


def _relu_grad(op: Builder, node: Node) -> Any:
    dy, y = inputs(node)
    return _if_finite(
        op, dy, lambda op: op.Mul(dy, op.cast_like(op.cast(y, DataType.BOOL), dy)), node
    )


def _extremum(op: Builder, node: Node) -> Any:
    x, kind, axes = inputs(node)[0], attribute(node, "kind"), attribute(node, "axes")
    return _if_finite(op, x, lambda op: op.emit(f"Reduce{kind}", x, axes), node)


def _arg_extremum(op: Builder, node: Node) -> Any:
    x, kind, axis = inputs(node)[0], attribute(node, "kind"), attribute(node, "axis")
    return _if_finite(op, x, lambda op: _search(op, x, kind, axis), node)


def _search(op: Builder, x: Value, kind: str, axis: int) -> Value:
    """ArgMax is several times slower than ReduceMax, so find the winning group first."""
    sizes = op.sizes(x)
    length, outer, inner = sizes[axis], product(sizes[:axis]), product(sizes[axis + 1 :])
    if inner == 1 or (isinstance(length, int) and length < 8 * _GROUP):
        return op.emit(f"Arg{kind}", x, axis=axis)
    exact = [n for n in range(_GROUP // 2, _GROUP + 1) if length % n == 0]
    members = exact[-1] if exact else _GROUP
    groups = (length + members - 1) // members
    x = op.reshape(x, [outer, length, inner])
    if not exact:
        worst = -math.inf if kind == "Max" else math.inf
        x = op.Pad(x, [0, 0, 0, 0, groups * members - length, 0], worst)
        x = shaped(x, [outer, groups * members, inner])
    best = op.emit(f"Reduce{kind}", op.reshape(x, [outer * groups, members, inner]), [1])
    first = op.Mul(op.emit(f"Arg{kind}", op.reshape(best, [outer, groups, inner]), axis=1), members)
    rivals = op.GatherElements(x, op.Add(first, [[i] for i in range(members)]), axis=1)
    found = op.Add(first, op.emit(f"Arg{kind}", rivals, axis=1))
    return op.reshape(found, [*sizes[:axis], 1, *sizes[axis + 1 :]])


def _silu(op: Builder, node: Node) -> Any:
    x = inputs(node)[0]
    # Beside its gradient, the standard form is all work that the two share.
    if x.dtype != DataType.FLOAT or any(
        n.op_type in ("SiluGrad", "Gate", "Sigmoid") for n in x.consumers()
    ):
        return None
    return final(op.QuickGelu(x, alpha=1.0, _domain=MICROSOFT))


def _gelu(op: Builder, node: Node) -> Any:
    """Beside its gradient, all but one product is work that the two share."""
    x, exact = inputs(node)[0], attribute(node, "approximate", "none") == "none"
    beside = any(n.op_type == "GeluGrad" for n in x.consumers())
    return op.Mul(x, normal_cdf(op, x)) if exact and beside else None


def _channel_affine(op: Builder, node: Node) -> Any:
    """One pass in place of two. The kernel runs on threads over the batch and the channels."""
    x, gain, bias = inputs(node)
    if x.dtype != DataType.FLOAT or x.shape is None or rank(x) < 4 or 0 in dims(x):
        return None
    zeros, ones = (op.full(op.sizes(gain), fill, DataType.FLOAT) for fill in (0, 1))
    return op.BatchNormalization(x, gain, bias, zeros, ones, epsilon=0)


def _gemm(op: Builder, node: Node) -> Any:
    return _no_terms(op, node) or _weight_gradient(op, node) or _bias_apart(op, node)


def _no_terms(op: Builder, node: Node) -> Any:
    """The weight gradient of an empty batch, which older kernels refuse or leave unwritten."""
    (a, b, bias), y = inputs(node, 3), node.outputs[0]
    if a.shape is None or y.shape is None or dims(a)[-1 - attribute(node, "transA", 0)] != 0:
        return None
    # The result cannot be asked for its own sizes.
    known = {dim: op.size(x, i) for x in (a, b) for i, dim in enumerate(x.shape or ())}
    sizes = [known.get(dim, op.resolve(dim)) for dim in dims(y)]
    if any(size is None for size in sizes):
        return None
    zeros = op.full(sizes, 0, a.dtype)
    return zeros if bias is None else op.Add(zeros, op.Mul(bias, attribute(node, "beta", 1)))


def _weight_gradient(op: Builder, node: Node) -> Any:
    """With `transA`, the kernel transposes the operand again for each stripe of the result."""
    (a, b, bias), settings = inputs(node, 3), attributes(node)
    if not settings.pop("transA", 0) or settings.get("transB") or a.dtype != DataType.FLOAT:
        return None
    if a.shape is None or b.shape is None:
        return None
    (rows, left), right = map(estimated_size, dims(a)), estimated_size(dims(b)[1])
    if min(rows, left) < 512 or right < 128:
        return None
    if bias is None and (rows + left) * right < rows * left:  # This way copies less.
        return final(op.Transpose(final(op.Gemm(final(op.Transpose(b)), a, **settings))))
    return final(op.Gemm(final(op.Transpose(a)), b, bias, **settings))


def _bias_apart(op: Builder, node: Node) -> Any:
    """The kernel spreads a bias over the result on one thread, where Add uses them all."""
    (a, b, bias), y = inputs(node, 3), node.outputs[0]
    if bias is None or bias.shape == y.shape or attribute(node, "beta", 1) != 1:
        return None
    if not (y.shape and y.shape.is_static() and math.prod(y.shape.numpy()) >= _LARGE):
        return None
    return op.Add(final(op.Gemm(a, b, **attributes(node))), bias)


def _relu(op: Builder, node: Node) -> Any:
    x = inputs(node)[0]
    gemm = made_by(x, "Gemm")
    if gemm is None or x.dtype != DataType.FLOAT or len(x.uses()) > 1 or x.is_graph_output():
        return None
    settings = {**attributes(gemm), "activation": "Relu", "_domain": MICROSOFT}
    return final(op.FusedGemm(*gemm.inputs, **settings))


def _one_slice(op: Builder, node: Node) -> Any:
    """The gradient of `x[i]`. ScatterElements would read an index for each element."""
    (updates, indices, _), y, axis = inputs(node), node.outputs[0], attribute(node, "axis")
    index = constant(behind(indices, "Expand", *RESHAPES))
    if index is None or index.size != 1 or y.shape is None or updates.shape is None:
        return None
    length, sizes = y.shape[axis], op.sizes(updates)
    if not isinstance(length, int) or not -length <= index.item() < length:
        return None
    if list(updates.shape) != [*y.shape[:axis], 1, *y.shape[axis + 1 :]]:
        return None
    start = index.item() % length
    before, after = (
        [op.full([*sizes[:axis], count, *sizes[axis + 1 :]], 0, updates.dtype)] if count else []
        for count in (start, length - start - 1)
    )
    return op.Concat(*before, updates, *after, axis=axis)


def _spread(op: Builder, node: Node) -> Any:
    """An embedding's gradient. ScatterElements would need its zeros, and then a copy of them."""
    y = node.outputs[0]
    if y.shape is None or len(y.shape) != 2 or attribute(node, "axis") != 0:
        return None
    if not y.shape.is_static() or math.prod(y.shape.numpy()) < _LARGE:
        return None
    if inputs(node)[0].shape is None or row_indices(node) is node.inputs[1]:
        return None
    rows = RowIndex(op, node)
    return rows.dense(op, rows.compact(op), y)


def _reduce_sum(op: Builder, node: Node) -> Any:
    """A sum over leading axes, such as a bias's gradient, is four times faster as a product."""
    x, y, axes = inputs(node)[0], node.outputs[0], integers(node, "axes", 1)
    if x.dtype != DataType.FLOAT or x.shape is None or not axes or not isinstance(axes, list):
        return None
    sizes = op.sizes(x)
    rows, columns = product(sizes[: len(axes)]), product(sizes[len(axes) :])
    if sorted(axes) != list(range(len(axes))) or not isinstance(columns, int) or columns < 8:
        return None
    few = isinstance(rows, int) and rows <= _SMALL
    ones = op.const(np.ones(rows, np.float32)) if few else op.full([rows], 1, DataType.FLOAT)
    total = op.MatMul(ones, op.reshape(x, [rows, columns]))
    return op.reshape(total, [1] * (rank(y) + len(axes) - len(sizes)) + sizes[len(axes) :])


def prepare(graph: Graph) -> None:
    """The rewrites that span many nodes, and must see them before they are lowered."""
    carry_rows(graph)


RULES: dict[str, Rule] = {
    **providers.RULES,
    "KeepWhere": _keep_where,
    "Extremum": _extremum,
    "ArgExtremum": _arg_extremum,
    "Silu": _silu,
    "ChannelAffine": _channel_affine,
    "Spread": lambda op, n: _one_slice(op, n) or _spread(op, n),
    "Gelu": _gelu,
    "Gemm": _gemm,
    "MatMul": lambda op, n: _no_terms(op, n) or providers.fused_matmul([DataType.FLOAT], op, n),
    "LSTM": guarded_layer,
    "GRU": guarded_layer,
    "Relu": _relu,
    "ReluGrad": _relu_grad,
    "ReduceSum": _reduce_sum,
}
