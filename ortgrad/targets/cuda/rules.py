"""The kernels to use on ONNX Runtime's CUDA provider, where the standard form is wrong or slow."""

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
    inputs,
    is_float,
    rank,
    scalar,
    symbolic_value,
)
from ortgrad.graph.windows import shaped
from ortgrad.ops.indexing import flatten_scatter
from ortgrad.passes import half
from ortgrad.passes.legalize import first_extreme
from ortgrad.passes.lower import final
from ortgrad.passes.simplify import Rule, reduction_axes
from ortgrad.passes.widening import retype_parameters
from ortgrad.targets import providers
from ortgrad.targets.cuda import pools, tensor_cores

# Half precision is kept by what rounds once, and by the products, which accumulate in float32.
IN_HALF = half.EXACT | half.ROUNDED_ONCE | {
    "Conv", "ConvInputGrad", "ConvTranspose", "ConvWeightGrad", "Gemm", "MatMul",
    "KeepWhere", "ReluGrad",
}  # fmt: skip
# CumSum's blocks. So many levels of them cover any length that a kernel can index.
_BLOCK, _LEVELS = 256, 4
_MOST_INDICES = 5


def _integers_as_doubles(op: Builder, node: Node) -> Any:
    """Reduce kernels pass integers through float32, and the scatter reads their bits as floats."""
    x = inputs(node)[0]
    copies = node.op_type == "ScatterElements" and attribute(node, "reduction", "none") == "none"
    if is_float(x) or symbolic_value(x) or copies:
        return None
    if x.dtype == DataType.INT64 and node.op_type in ("ReduceMax", "ReduceMin"):
        return _extreme_of_int64(op, node)
    notes.ANY_ORDER.set(node, True)  # The copy in float64 inherits the note.
    return retype_parameters(op, node, {"T": DataType.DOUBLE})


def _extreme_of_int64(op: Builder, node: Node) -> Any:
    """float64 orders them but for their last bits, which a second pass settles."""
    x, axes = inputs(node, 2)
    kept: dict[str, Any] = {**attributes(node), "keepdims": 1}
    rounded = op.Min(op.cast(x, DataType.DOUBLE), math.nextafter(2**63, 0))
    best = op.emit(node.op_type, rounded, axes, **kept)
    base = op.cast(best, DataType.INT64)
    worst = -math.inf if node.op_type == "ReduceMax" else math.inf
    rest = op.Where(op.Equal(rounded, best), op.cast(op.Sub(x, base), DataType.DOUBLE), worst)
    y = op.Add(base, op.cast(op.emit(node.op_type, rest, axes, **kept), DataType.INT64))
    return y if attribute(node, "keepdims", 1) else op.Squeeze(y, axes)


def _reduction(op: Builder, node: Node) -> Any:
    """The kernels refuse to drop an axis of length 0."""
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
    """A reader of Shape does not wait for the device, but one of Size does."""
    x = inputs(node)[0]
    if not notes.BARRIER.of(node):
        return None if x.shape is None else op.value(op.numel(x), DataType.INT64)
    # Its reader is then queued after the kernel that makes `x`. Inferred, it would be folded.
    shape = op.node("Shape", [x], {}).outputs[0]
    shape.type = node.outputs[0].type
    return final(op.node("Size", [shape], {}).outputs[0])


def _safe_branch(op: Builder, node: Node) -> Any:
    """The host would wait to learn whether a quicker branch will do."""
    name = notes.SAFE_BRANCH.of(node)
    return providers.inline_branch(op, node, name) if name else None


def _cum_sum(op: Builder, node: Node) -> Any:
    """The kernel sums each result from the start, so a long axis goes in blocks."""
    x, axis = inputs(node)[0], scalar(inputs(node)[1])
    if x.shape is None or axis is None or symbolic_value(x):
        return None
    sizes, axis = op.sizes(x), axis % rank(x)
    if isinstance(length := sizes[axis], int) and length <= _BLOCK:
        return None
    rows = op.reshape(x, [product(sizes[:axis]), length, product(sizes[axis + 1 :])])
    return op.reshape(_scanned(op, rows, _LEVELS, **attributes(node)), sizes)


def _scanned(op: Builder, x: Value, levels: int, exclusive: int = 0, reverse: int = 0) -> Value:
    """CumSum along the second of three axes: within blocks, plus the totals of earlier ones."""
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
    y = op.Add(y, op.Unsqueeze(_scanned(op, totals, levels - 1, 1, reverse), [2]))
    y = op.reshape(y, [outer, count * block, inner])
    return y if missing == 0 else shaped(op.Slice(y, [0], [length], [1]), [outer, length, inner])


def _scatter_nd(op: Builder, node: Node) -> Any:
    """With longer tuples of indices, the kernel takes pinned memory."""
    data, indices, updates = inputs(node)
    if data.shape is None or not indices.shape or indices.shape[-1] in range(_MOST_INDICES + 1):
        return None
    flat = op.ScatterElements(*flatten_scatter(op, data, indices, updates), **attributes(node))
    return op.reshape_like(flat, data)


RULES: dict[str, Rule] = {
    **providers.RULES,
    **{f"Reduce{kind}": _reduction for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum")},
    **dict.fromkeys(("ArgMax", "ArgMin"), first_extreme),
    # cuDNN's form would rearrange weights that are no constants at every call.
    **dict.fromkeys(("GRU", "LSTM", "RNN"), expand),
    "Conv": tensor_cores.conv,
    "ConvTranspose": tensor_cores.conv_transpose,
    "CumSum": _cum_sum,
    "If": _safe_branch,
    "WindowMax": pools.window_max,
    "ScatterElements": _integers_as_doubles,
    "ScatterND": _scatter_nd,
    "Size": _size,
    "SimplifiedLayerNormalization": expand,  # Its schema misstates the shape of its statistics.
    "MatMul": functools.partial(providers.fused_matmul, [*HALF, DataType.FLOAT, DataType.DOUBLE]),
    # The kernel turns a NaN into 0, which would hide an overflow from GradScaler.
    "Relu": lambda op, node: op.Max(node.inputs[0], 0),
}
