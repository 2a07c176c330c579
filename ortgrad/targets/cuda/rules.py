"""Lowering rules for the nodes on which ONNX Runtime 1.25's CUDA kernels are wrong or slow."""

from __future__ import annotations

import functools
import math
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph import notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import expand
from ortgrad.graph.sizes import minimum, product
from ortgrad.graph.values import (
    HALF,
    INT64_MAX,
    attribute,
    attributes,
    constant,
    inputs,
    is_float,
    rank,
    scalar,
    symbolic_value,
)
from ortgrad.graph.windows import with_shape
from ortgrad.ops.indexing import flatten_scatter
from ortgrad.passes import half
from ortgrad.passes.legalize import int64_arg_extremum
from ortgrad.passes.lower import final
from ortgrad.passes.simplify import Rule, reduction_axes
from ortgrad.passes.widening import retype_parameters
from ortgrad.targets import providers
from ortgrad.targets.cuda import pools, tensor_cores

# These stay in half precision: the operators that round once, and the products, which accumulate in
# float32.
IN_HALF = half.EXACT | half.ROUNDED_ONCE | {
    "Conv", "ConvInputGrad", "ConvTranspose", "ConvWeightGrad", "Gemm", "MatMul",
    "KeepWhere", "ReluGrad",
}  # fmt: skip
# The length of CumSum's blocks, and enough levels of them for any length that a kernel can index.
_BLOCK, _LEVELS = 256, 4
_MOST_INDICES = 5


def _modulo_size(op: Builder, node: Node) -> Any:
    """An integer remainder by a size that varies, as in a max pool's indices, without Mod.

    ONNX Runtime 1.32's kernel waits to learn if the divisor is zero, unless that is a constant.
    """
    x, size = inputs(node)
    is_size = symbolic_value(size) is not None and constant(size) is None
    if is_float(x) or not is_size or symbolic_value(x) or attribute(node, "fmod"):
        return None
    # float64 rounds a quotient above 2**53. What is left is small, so a second round is exact.
    for _ in range(2):
        quotient = op.Floor(op.cast(x, DataType.DOUBLE) / op.cast(size, DataType.DOUBLE))
        x = x - op.cast_like(quotient, x) * size
    return x


def _integers_as_doubles(op: Builder, node: Node) -> Any:
    """Compute an integer reduction, or a scatter that combines integers, in float64.

    The Reduce kernels convert integers to float32, and ScatterElements reads their bits as floats.
    """
    x = inputs(node)[0]
    copies = node.op_type == "ScatterElements" and attribute(node, "reduction", "none") == "none"
    if is_float(x) or symbolic_value(x) or copies:
        return None
    if x.dtype == DataType.INT64 and node.op_type in ("ReduceMax", "ReduceMin"):
        return _extreme_of_int64(op, node)
    notes.ANY_ORDER.set(node, True)  # The copy in float64 inherits the note.
    return retype_parameters(op, node, {"T": DataType.DOUBLE})


def _extreme_of_int64(op: Builder, node: Node) -> Any:
    """An exact ReduceMax or ReduceMin: a second pass settles the bits that float64 drops."""
    x, axes = inputs(node, 2)
    kept: dict[str, Any] = {**attributes(node), "keepdims": 1}
    rounded = op.Min(op.cast(x, DataType.DOUBLE), math.nextafter(2**63, 0))
    best = op.emit(node.op_type, rounded, axes, **kept)
    base = op.cast(best, DataType.INT64)
    worst = -math.inf if node.op_type == "ReduceMax" else math.inf
    rest = op.Where(op.Equal(rounded, best), op.cast(x - base, DataType.DOUBLE), worst)
    y = base + op.cast(op.emit(node.op_type, rest, axes, **kept), DataType.INT64)
    return y if attribute(node, "keepdims", 1) else op.Squeeze(y, axes)


def _reduction(op: Builder, node: Node) -> Any:
    """Also avoid dropping an axis that may have length 0, which the kernels refuse to do."""
    if (exact := _integers_as_doubles(op, node)) is not None:
        return exact
    x, y, axes = inputs(node)[0], node.outputs[0], reduction_axes(node)
    if axes is None or not is_float(x):
        return None
    lengths = [x.shape[axis] for axis in axes]
    if 0 in lengths and node.op_type == "ReduceSum":
        reduced = {axis % rank(x) for axis in axes}
        sizes = [1 if axis in reduced else size for axis, size in enumerate(op.sizes(x))]
        zeros = op.full(sizes, 0, x.dtype)
        return zeros if attribute(node, "keepdims", 1) else op.Squeeze(zeros, axes)
    if attribute(node, "keepdims", 1) or all(isinstance(n, int) and n for n in lengths):
        return None
    return op.like(op.Squeeze(op.emit(node.op_type, x, axes), axes), y)


def _size(op: Builder, node: Node) -> Any:
    """Compute Size from Shape, since a consumer of Size makes the host wait for the device."""
    x = inputs(node)[0]
    if not notes.BARRIER.of(node):
        return None if x.shape is None else op.value(op.numel(x), DataType.INT64)
    # The Shape makes the barrier's consumers run after the producer of `x`. It is added without
    # inference, which would let it be folded.
    shape = op.node("Shape", [x], {}).outputs[0]
    shape.type = node.outputs[0].type
    return final(op.node("Size", [shape], {}).outputs[0])


def _safe_branch(op: Builder, node: Node) -> Any:
    """Always take the branch that is right for every input, so that the host need not wait."""
    name = notes.SAFE_BRANCH.of(node)
    return providers.inline_branch(op, node, name) if name else None


def _cum_sum(op: Builder, node: Node) -> Any:
    """Scan a long axis in blocks, since the kernel takes quadratic time in the axis's length."""
    x, axis = inputs(node)[0], scalar(inputs(node)[1])
    if x.shape is None or axis is None or symbolic_value(x):
        return None
    sizes, axis = op.sizes(x), axis % rank(x)
    if isinstance(length := sizes[axis], int) and length <= _BLOCK:
        return None
    rows = op.reshape(x, [product(sizes[:axis]), length, product(sizes[axis + 1 :])])
    return op.reshape(_blocked_cum_sum(op, rows, _LEVELS, **attributes(node)), sizes)


def _blocked_cum_sum(
    op: Builder, x: Value, levels: int, exclusive: int = 0, reverse: int = 0
) -> Value:
    """CumSum along the second of three axes: within blocks, plus the totals of earlier blocks."""
    outer, length, inner = op.sizes(x)
    if levels == 1 or (isinstance(length, int) and length <= _BLOCK):
        return final(op.CumSum(x, 1, exclusive=exclusive, reverse=reverse))
    block, count = minimum(length, _BLOCK), (length + _BLOCK - 1) // _BLOCK
    if (missing := count * block - length) != 0:
        x = op.Pad(x, [0, 0, 0, 0, missing, 0])
    x = op.reshape(x, [outer, count, block, inner])
    y = final(op.CumSum(x, 2, exclusive=exclusive, reverse=reverse))
    ends = [op.Slice(v, *([[0], [1]] if reverse else [[-1], [INT64_MAX]]), [2]) for v in (y, x)]
    totals = op.reshape(op.Add(*ends) if exclusive else ends[0], [outer, count, inner])
    y = y + op.Unsqueeze(_blocked_cum_sum(op, totals, levels - 1, 1, reverse), [2])
    y = op.reshape(y, [outer, count * block, inner])
    return (
        y if missing == 0 else with_shape(op.Slice(y, [0], [length], [1]), [outer, length, inner])
    )


def _scatter_nd(op: Builder, node: Node) -> Any:
    """Flatten index tuples of over `_MOST_INDICES` entries, which would take pinned memory."""
    data, indices, updates = inputs(node)
    if data.shape is None or not indices.shape or indices.shape[-1] in range(_MOST_INDICES + 1):
        return None
    flat = op.ScatterElements(*flatten_scatter(op, data, indices, updates), **attributes(node))
    return op.reshape_like(flat, data)


RULES: dict[str, Rule] = {
    **providers.RULES,
    **{f"Reduce{kind}": _reduction for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum")},
    **dict.fromkeys(("ArgMax", "ArgMin"), int64_arg_extremum),
    # The cuDNN kernel would rearrange the weights at every call, since they are not constants.
    **dict.fromkeys(("GRU", "LSTM", "RNN"), expand),
    "Conv": tensor_cores.conv,
    "ConvTranspose": tensor_cores.conv_transpose,
    "CumSum": _cum_sum,
    "If": _safe_branch,
    "Mod": _modulo_size,
    "WindowMax": pools.window_max,
    "ScatterElements": _integers_as_doubles,
    "ScatterND": _scatter_nd,
    "Size": _size,
    "SimplifiedLayerNormalization": expand,  # Its schema misstates the shape of its statistics.
    "MatMul": functools.partial(providers.fused_matmul, [*HALF, DataType.FLOAT, DataType.DOUBLE]),
    # The kernel turns a NaN into 0, which would hide an overflow from GradScaler.
    "Relu": lambda op, node: op.Max(node.inputs[0], 0),
}
