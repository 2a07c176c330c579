"""Handling tensors of over eight axes, on which ONNX Runtime 1.25's CUDA kernels fail."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from onnx_ir import Graph, Node, Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple, rewrite
from ortgrad.graph.inference import BROADCASTING
from ortgrad.graph.sizes import Size, Symbolic, dim_of, product
from ortgrad.graph.values import attribute, attributes, dims, inputs, rank, source
from ortgrad.graph.windows import as_sizes, with_shape
from ortgrad.passes.simplify import Rule, permutation, reduction_axes

MOST_AXES = 8
# These reductions can be applied to one axis after another.
_REDUCTIONS = ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum")


def limit_ranks(graph: Graph) -> None:
    """Rewrite each node with too many axes to work on reshaped operands, or raise an error."""
    for body in walk.all_graphs(graph):
        op = Builder(body)
        for node in [node for node in body if not node.domain and node.op_type in _RULES]:
            shapes = [x.shape for x in (*node.inputs, *node.outputs) if x is not None]
            if any(len(shape or ()) > MOST_AXES for shape in shapes):
                rule = None if None in shapes else _RULES[node.op_type]
                if not (rule and rewrite(op, node, rule)):
                    reason = f"on a GPU, ONNX Runtime's {node.op_type} takes up to 8 axes"
                    raise UnsupportedError(reason, source(node))
    walk.prune(graph)


def broadcast_sizes(op: Builder, shapes: Sequence[Sequence[Size]]) -> list[Size]:
    """The sizes that these shapes broadcast to."""
    result: list[Size] = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        length: Any = 1
        for size in (size for size in sizes if size != 1):
            if length == 1 or isinstance(size, int):
                length = size
            elif not isinstance(length, int) and dim_of(length) != dim_of(size):
                length = Symbolic(op, op.Where(op.Equal([size], 1), length.value, [size]))
        result.insert(0, length)
    return result


def expanded(op: Builder, x: Value, sizes: Sequence[Size]) -> Value:
    """`x` broadcast to `sizes`, however many axes that is."""
    current: list[Size] = [*[1] * (len(sizes) - rank(x)), *op.sizes(x)]
    growing = [i for i, size in enumerate(sizes) if dim_of(size) != dim_of(current[i])]
    if growing and len(sizes) <= MOST_AXES:
        return with_shape(op.Expand(x, list(sizes)), sizes)
    for axis in growing:
        outer, _, inner = _around(current, axis)
        x = op.Expand(op.reshape(x, _around(current, axis)), [outer, sizes[axis], inner])
        current[axis] = sizes[axis]
    return op.reshape(x, sizes)


def _around(sizes: Sequence[Size], axis: int) -> list[Size]:
    """The sizes merged into three: before the axis, along it, and after it."""
    return [product(list(sizes[:axis])), sizes[axis], product(list(sizes[axis + 1 :]))]


def _broadcasting(op: Builder, node: Node) -> Any:
    sizes = broadcast_sizes(op, list(map(op.sizes, inputs(node))))
    operands = [
        op.reshape(x, [])
        if set(dims(x)) <= {1}
        else op.reshape(expanded(op, x, sizes), [product(sizes)])
        for x in inputs(node)
    ]
    return op.reshape(op.emit(node.op_type, *operands, **attributes(node)), sizes)


def _expand(op: Builder, node: Node) -> Any:
    x, shape = inputs(node)
    wanted = as_sizes(op, shape, math.prod(shape.shape.numpy()))
    return op.Identity(expanded(op, x, broadcast_sizes(op, [op.sizes(x), wanted])))


def _by_axis(op: Builder, x: Value, steps: Any) -> Value:
    """Apply each `(axis, function)` to a view of three axes that has `axis` in the middle."""
    sizes = op.sizes(x)
    for axis, step in steps:
        y = step(op.reshape(x, _around(sizes, axis % len(sizes))))
        x, sizes[axis] = y, op.size(y, 1)
    return op.Identity(op.reshape(x, sizes))


def _reduction(op: Builder, node: Node) -> Any:
    x, axes = inputs(node)[0], reduction_axes(node)
    if axes is None:
        return None
    kind = node.op_type
    if kind == "ReduceSumSquare":
        x, kind = op.Mul(op.reshape(x, [op.numel(x)]), op.reshape(x, [op.numel(x)])), "ReduceSum"
        x = op.reshape_like(x, inputs(node)[0])
    y = _by_axis(op, x, [(axis, lambda x: op.emit(kind, x, [1])) for axis in axes])
    return y if attribute(node, "keepdims", 1) or not axes else op.Squeeze(y, axes)


def _slice(op: Builder, node: Node) -> Any:
    x, starts, ends, axes, steps = inputs(node, 5)
    count = math.prod(starts.shape.numpy())
    axes = as_sizes(op, axes, count) if axes else range(count)
    if not all(isinstance(axis, int) for axis in axes):
        return None
    bounds = [as_sizes(op, v, count) if v else [1] * count for v in (starts, ends, steps)]
    cuts = [
        lambda x, start=start, end=end, step=step: op.Slice(x, [start], [end], [1], [step])
        for start, end, step in zip(*bounds, strict=True)
    ]
    return _by_axis(op, x, zip(axes, cuts, strict=True))


def _pad(op: Builder, node: Node) -> Any:
    x, pads, fill, axes = inputs(node, 4)
    amounts, mode = as_sizes(op, pads, 2 * rank(x)) if axes is None else [], attribute(node, "mode")
    steps = [
        (axis, lambda x, a=a, b=b: op.Pad(x, [0, a, 0, 0, b, 0], fill, mode=mode))
        for axis, (a, b) in enumerate(zip(amounts, amounts[rank(x) :], strict=False))
        if a != 0 or b != 0
    ]
    return _by_axis(op, x, steps) if amounts else None


def _tile(op: Builder, node: Node) -> Any:
    x, repeats = inputs(node)
    counts = enumerate(as_sizes(op, repeats, rank(x)))
    steps = [(axis, lambda x, n=n: op.Tile(x, [1, n, 1])) for axis, n in counts if n != 1]
    return _by_axis(op, x, steps)


def _transpose(op: Builder, node: Node) -> Any:
    """Move each axis into place in turn, by a Transpose of four merged axes."""
    x, perm = inputs(node)[0], permutation(node) or []
    sizes, order = op.sizes(x), list(range(rank(x)))
    for place, axis in enumerate(perm):
        if (current := order.index(axis)) != place:
            runs = order[:place], order[place:current], [axis], order[current + 1 :]
            blocks = op.reshape(x, [product([sizes[i] for i in run]) for run in runs])
            x = op.Transpose(blocks, perm=[0, 2, 1, 3])
            order.insert(place, order.pop(current))
    return op.Identity(op.reshape(x, [sizes[axis] for axis in perm]))


def _along_axis(op: Builder, node: Node) -> Any:
    """For an operator that works along one axis, if its operands agree in all the others."""
    first = inputs(node)[0]
    axis = attribute(node, "axis", -1 if node.op_type == "TopK" else 0) % rank(first)
    sizes, tensors = op.sizes(first), [x for x in inputs(node) if rank(x) == rank(first)]
    if len({(*dims(x)[:axis], *dims(x)[axis + 1 :]) for x in tensors}) > 1:
        return None
    operands = [
        op.reshape(x, _around(op.sizes(x), axis)) if x in tensors else x for x in inputs(node)
    ]
    settings: dict[str, Any] = attributes(node) | {"axis": 1}
    results = as_tuple(op.emit(node.op_type, *operands, _outputs=len(node.outputs), **settings))
    kept = attribute(node, "keepdims", 1)
    return [
        op.reshape(y, [*sizes[:axis], *([op.size(y, 1)] if kept else []), *sizes[axis + 1 :]])
        for y in results
    ]


_RULES: dict[str, Rule | None] = {
    **dict.fromkeys((*BROADCASTING, "PRelu"), _broadcasting),
    **{f"Reduce{kind}": _reduction for kind in (*_REDUCTIONS, "SumSquare")},
    **dict.fromkeys(("ArgMax", "ArgMin", "GatherElements", "ScatterElements", "TopK"), _along_axis),
    "Expand": _expand,
    "Pad": _pad,
    "Slice": _slice,
    "Tile": _tile,
    "Transpose": _transpose,
    **dict.fromkeys(("Einsum", "NonZero", "ReduceLogSum", "Resize")),
}
