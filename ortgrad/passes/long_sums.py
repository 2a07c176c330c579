"""Keeping long sums accurate in ONNX Runtime's own kernels, by adding in blocks.

Those kernels keep one running total, which drifts over many terms. Where a length is not known
until the run, an If chooses between the original node and the blocked form.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from onnx_ir import DataType, Graph, Node, Value

from ortgrad.graph import notes, walk
from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT, as_tuple, rewrite
from ortgrad.graph.sizes import Size, Symbolic, minimum, product
from ortgrad.graph.values import HALF, attribute, dims, inputs, integers, rank, scalar
from ortgrad.graph.windows import declared_window, pad_or_crop
from ortgrad.ops.blocked_sums import (
    BLOCK,
    IN_BLOCKS,
    blocked_running_sum,
    blocked_sum,
    blocked_sum_at_run_time,
    mark_unblocked,
)
from ortgrad.ops.linear_solves import transposed
from ortgrad.ops.norms import axes_from, inverse_deviation, widen
from ortgrad.passes.simplify import Rule

# The most terms that one running total may add up.
SHORT = 1024
# Higher limits for kernels that are expensive to replace, and match eager's accuracy up to them.
_SHORT_NORM, _SHORT_SOFTMAX, _SHORT_DOTS, _SHORT_PRODUCT = 2**13, 2**16, 2**12, 2**18
_FEW_DOTS = 16  # A product with at most this many results takes the lower limit, _SHORT_DOTS.
_FLOATS = (DataType.FLOAT, DataType.DOUBLE, *HALF)


def shorten_sums(graph: Graph, *, float64: bool = False) -> None:
    """Rewrite the lowered nodes whose sums may be long. With `float64`, scans may use that type."""
    _shorten(Builder(graph), {**_RULES, "CumSum": _wide_running_sum} if float64 else _RULES)
    walk.prune(graph)


def _shorten(op: Builder, rules: Mapping[str, Rule]) -> None:
    for node in list(op.graph):
        for body in walk.subgraphs(node):
            _shorten(Builder(body, op), rules)
        rule = rules.get(node.op_type) if node.domain in ("", MICROSOFT) else None
        if rule and not notes.PLAIN_SUM.of(node) and (x := inputs(node)[0]).dtype in _FLOATS:
            known = all(v.shape is not None for v in inputs(node) if v)
            if (known or rule is _reduction) and 0 not in (x.shape or ()):
                rewrite(op, node, rule)


def _if_long(
    op: Builder, node: Node, length: Size, accurate: Callable[[Builder], Any], short: int = SHORT
) -> Any:
    """The node's replacement, which uses `accurate` whenever `length` is over `short`."""

    @formula
    def results(op: Builder) -> list[Value]:
        pairs = zip(as_tuple(accurate(op)), node.outputs, strict=False)
        return [op.like(op.cast(new, old.dtype or new.dtype), old) for new, old in pairs]

    if isinstance(length, int):
        return results(op) if length > short else None
    long, stock = op.subgraph(), op.subgraph()
    (original,) = stock.copy([node], {})
    for output in original.outputs:
        output.name = output.name or walk.fresh_name("unused")
    mark_unblocked(original.outputs[0])
    long.graph.name = walk.fresh_name(IN_BLOCKS)
    return op.If(
        op.Greater(length.value, short),
        then_branch=long.finish(*results(long)),
        else_branch=stock.finish(*original.outputs),
        _outputs=len(node.outputs),
    )


def _count(op: Builder, x: Value, axes: list[int]) -> Size:
    return product([op.size(x, axis) for axis in axes])


def _mean(op: Builder, x: Value, axes: list[int]) -> Value:
    return blocked_sum(op, x, axes) / _count(op, x, axes)


def _reduction(op: Builder, node: Node) -> Any:
    x, axes = inputs(node)[0], integers(node, "axes", 1)
    if not axes and attribute(node, "noop_with_empty_axes"):
        return None
    if x.shape is not None and not isinstance(axes, Value):
        axes = [axis % rank(x) for axis in axes or range(rank(x))]
        count = _count(op, x, axes)
        add: Callable[..., Value] = functools.partial(blocked_sum, axes=axes)
    elif x.shape is not None and x.shape.is_static() and math.prod(x.shape.numpy()) <= SHORT:
        return None
    else:
        shape = op.Shape(x)
        axes = op.value(axes, DataType.INT64) if axes else op.Range(0, op.Size(shape), 1)
        count = Symbolic(op, op.ReduceProd(op.Gather(shape, axes)))
        add = functools.partial(blocked_sum_at_run_time, axes=axes)

    def accurate(op: Builder) -> Value:
        y = _REDUCTIONS[node.op_type](op, widen(op, x), functools.partial(add, op), axes, count)
        return y if attribute(node, "keepdims", 1) else op.Squeeze(y, axes)

    return _if_long(op, node, count, accurate)


def _average(op: Builder, x: Value, add: Callable[..., Value], _: Any, count: Size) -> Value:
    return add(x) / count


def _log_sum_exp(op: Builder, x: Value, add: Callable[..., Value], axes: Any, _: Size) -> Value:
    top = op.ReduceMax(x, axes)
    top = op.Where(op.Less(op.Abs(top), math.inf), top, 0)
    return op.Log(add(op.Exp(x - top))) + top


# Each takes the builder, the operand, a function that sums over the axes, the axes, and the number
# of terms.
_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceSum": lambda op, x, add, *_: add(x),
    "ReduceMean": _average,
    "ReduceSumSquare": lambda op, x, add, *_: add(x * x),
    "ReduceL1": lambda op, x, add, *_: add(op.Abs(x)),
    "ReduceL2": lambda op, x, add, *_: op.Sqrt(add(x * x)),
    "ReduceLogSum": lambda op, x, add, *_: op.Log(add(x)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _operand_and_axis(op: Builder, node: Node) -> tuple[Value, int | None]:
    """A CumSum's operand, and its axis if that is a constant."""
    x, axis = inputs(node)
    return x, None if scalar(axis) is None else scalar(axis) % rank(x)


def _directions(node: Node) -> dict[str, int]:
    return {name: attribute(node, name, 0) for name in ("exclusive", "reverse")}


def _wide_running_sum(op: Builder, node: Node) -> Any:
    """CumSum in float64, in which eager keeps its running total too."""
    x, axis = _operand_and_axis(op, node)
    length = None if axis is None else dims(x)[axis]
    if x.dtype == DataType.DOUBLE or (isinstance(length, int) and length <= BLOCK):
        return None
    wide = op.CumSum(op.cast(x, DataType.DOUBLE), node.inputs[1], **_directions(node))
    return op.cast_like(wide, x)


def _running_sum(op: Builder, node: Node) -> Any:
    x, axis = _operand_and_axis(op, node)
    if x.dtype == DataType.DOUBLE:
        return None

    def along(op: Builder, axis: int) -> Value:
        return blocked_running_sum(op, widen(op, x), axis, **_directions(node))

    if axis is not None:
        return _if_long(op, node, op.size(x, axis), functools.partial(along, axis=axis))
    if x.shape is not None and x.shape.is_static() and max(x.shape.numpy()) <= SHORT:
        return None
    # The axis is not a constant, so the sizes before, along and after it are computed at run time.
    shape, index = op.Shape(x), op.Mod(op.cast(inputs(node)[1], DataType.INT64), rank(x))
    sides = (op.emit(test, op.arange(rank(x)), index) for test in ("Less", "Equal", "Greater"))
    parts = [Symbolic(op, op.ReduceProd(op.Where(side, shape, 1))) for side in sides]

    def accurate(op: Builder) -> Value:
        rows = op.reshape(widen(op, x), parts)
        return op.reshape_like(blocked_running_sum(op, rows, 1, **_directions(node)), x)

    return _if_long(op, node, parts[1], accurate)


def _softmax(op: Builder, node: Node) -> Any:
    x = inputs(node)[0]
    axes = [attribute(node, "axis", -1) % rank(x)]

    def accurate(op: Builder) -> Value:
        wide = widen(op, x)
        shifted = wide - op.ReduceMax(wide, axes)
        total = blocked_sum(op, weights := op.Exp(shifted), axes)
        if node.op_type == "LogSoftmax":
            return shifted - op.Log(total)
        return weights / total

    return _if_long(op, node, _count(op, x, axes), accurate, _SHORT_SOFTMAX)


def _layer_normalization(op: Builder, node: Node) -> Any:
    operand, scale, bias = inputs(node, 3)
    axes = axes_from(operand, attribute(node, "axis", -1))

    def accurate(op: Builder) -> tuple[Value, ...]:
        x = widen(op, operand)
        rough = _mean(op, x, axes)
        centred = x - rough
        drift = _mean(op, centred, axes)
        centred = centred - drift
        variance = _mean(op, centred * centred, axes)
        inverse = inverse_deviation(op, variance, attribute(node, "epsilon", 1e-5))
        y = centred * inverse * widen(op, scale)
        return y if bias is None else y + widen(op, bias), rough + drift, inverse

    return _if_long(op, node, _count(op, operand, axes), accurate, _SHORT_NORM)


def _average_pool(op: Builder, node: Node) -> Any:
    """For windows that tile the image. Eager too keeps one running total for other windows."""
    x, kernel = inputs(node)[0], attribute(node, "kernel_shape")
    window = declared_window(node, kernel)
    tiles = window.strides == kernel and not any(window.pads) and set(window.dilations) == {1}
    if not tiles or attribute(node, "ceil_mode") or "auto_pad" in node.attributes:
        return None

    def accurate(op: Builder) -> Value:
        sizes = op.sizes(x)
        counts = [size // k for size, k in zip(sizes[2:], kernel, strict=True)]
        cropped = pad_or_crop(op, widen(op, x), [0] * len(kernel), window.covered(counts))
        pairs = [size for pair in zip(counts, kernel, strict=True) for size in pair]
        windows = op.reshape(cropped, [*sizes[:2], *pairs])
        means = _mean(op, windows, list(range(3, rank(windows), 2)))
        return op.reshape(means, [*sizes[:2], *counts])

    return _if_long(op, node, math.prod(kernel), accurate)


def _thin_product(op: Builder, node: Node) -> Any:
    """For a result of one row or one column, where the kernel does not add in blocks."""
    a, b, bias = inputs(node, 3)
    flip_a, flip_b = (attribute(node, name, 0) for name in ("transA", "transB"))
    length = op.size(a, -1 - flip_a)
    if isinstance(length, int) and length <= _SHORT_DOTS:
        return None
    rows = op.size(a, flip_a - 2) if rank(a) > 1 else 1
    columns = op.size(b, -1 - flip_b) if rank(b) > 1 else 1
    if 1 not in (rows, columns):
        fixed = isinstance(rows, int) and isinstance(columns, int)
        if fixed or not isinstance(length, int) or length <= _SHORT_PRODUCT:
            return None
        thin = op.Equal(op.value([minimum(rows, columns)]), 1)
        length = Symbolic(op, op.cast(thin, DataType.INT64)) * length

    def accurate(op: Builder) -> Value:
        left, right = _matrix(op, a, flip_a, 0), _matrix(op, b, flip_b, 1)
        terms = op.Unsqueeze(left, [-1]) * op.Unsqueeze(right, [-3])
        squeezed = [-2, *[-3] * (rank(a) == 1), *[-1] * (rank(b) == 1)]
        y = op.Squeeze(blocked_sum(op, terms, [rank(terms) - 2]), squeezed)
        y = y if (alpha := attribute(node, "alpha", 1)) == 1 else y * alpha
        return y if bias is None else y + widen(op, bias) * attribute(node, "beta", 1)

    few = isinstance(rows, int) and isinstance(columns, int) and rows * columns <= _FEW_DOTS
    return _if_long(op, node, length, accurate, _SHORT_DOTS if few else _SHORT_PRODUCT)


def _matrix(op: Builder, x: Value, flip: int, new_axis: int) -> Value:
    """A product's operand as a widened matrix, transposed if `flip` is set."""
    x = widen(op, x)
    return op.Unsqueeze(x, [new_axis]) if rank(x) == 1 else transposed(op, x) if flip else x


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(("FusedMatMul", "Gemm", "MatMul"), _thin_product),
    "AveragePool": _average_pool,
    "CumSum": _running_sum,
    "LayerNormalization": _layer_normalization,
    "LogSoftmax": _softmax,
    "Softmax": _softmax,
}
