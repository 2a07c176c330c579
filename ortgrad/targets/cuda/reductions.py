"""Splitting a long reduction with few results into two stages, so that the first fills the GPU."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from onnx_ir import Graph, Node, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import expand, rewrite
from ortgrad.graph.sizes import Size, product
from ortgrad.graph.values import attribute, dims, inputs, rank
from ortgrad.graph.walk import all_graphs, prune
from ortgrad.graph.windows import with_shape
from ortgrad.kernels.fuser.inlining import reduced_axes
from ortgrad.kernels.triton.loop_nests import SEGMENT
from ortgrad.ops.extrema import extremum
from ortgrad.ops.norms import moments
from ortgrad.passes.split import estimated_size
from ortgrad.targets.fusible import is_nonempty_float

_ENOUGH_BLOCKS = 256  # About two for each multiprocessor of a large GPU.
# In elements. One block takes about 10 microseconds for _LONGEST, and a launch about half that.
_LONGEST, _SHORTEST = 2**16, 2**13
_SUMS = ("ReduceMean", "ReduceSum", "ReduceSumSquare")


class _Cut(NamedTuple):
    """How to split a reduction over `axes`.

    The first stage keeps the outermost of them, or with a `step`, its chunks of that many elements.
    """

    axes: list[int]
    step: int | None


def split_reductions(graph: Graph) -> None:
    """Split long reductions. Also expand Moments, for which GPU kernels have no float64 sums."""
    rules = dict.fromkeys((*_SUMS, "Extremum", "ReduceMax", "ReduceMin"), _split)
    for body in all_graphs(graph):
        op = Builder(body)
        for node in body:
            if rule := _moments if node.op_type == "Moments" else rules.get(node.op_type):
                rewrite(op, node, rule)
    prune(graph)


def _cut(node: Node) -> _Cut | None:
    """How to split the reduction, or None if it is short or already fills the GPU."""
    x = inputs(node)[0]
    axes = [
        axis for axis in (is_nonempty_float(x) and reduced_axes(node)) or () if dims(x)[axis] != 1
    ]
    if not axes:
        return None
    lengths, length = list(map(estimated_size, dims(x))), dims(x)[axes[0]]
    together = min(math.prod(lengths[axes[-1] + 1 :]), SEGMENT)
    work = math.prod(lengths[axis] for axis in axes) * together
    blocks, first = math.prod(lengths) // work, lengths[axes[0]]
    # The estimate of a symbolic size may be far too small.
    varies = not all(isinstance(dims(x)[axis], int) for axis in axes)
    if blocks >= _ENOUGH_BLOCKS or work <= (_SHORTEST // 8 if varies else _LONGEST):
        return None
    wanted = max(min(4 * _ENOUGH_BLOCKS // blocks, work // _SHORTEST), 2)
    if len(axes) > 1 and (varies or first <= 4 * wanted):
        return _Cut(axes, None)
    if not isinstance(length, int):
        return _Cut(axes, _SHORTEST // together)
    step = -(-length // wanted)
    return _Cut(axes, next((n for n in range(step, 2 * step) if length % n == 0), step))


def _is_even(x: Value, cut: _Cut) -> bool:
    length = dims(x)[cut.axes[0]]
    return cut.step is None or (isinstance(length, int) and length % cut.step == 0)


def _in_chunks(op: Builder, x: Value, cut: _Cut, neutral: float) -> tuple[Value, list[int]]:
    """The operand of the first stage, and the axes that it reduces."""
    (axis, *others), step, sizes = cut.axes, cut.step, op.sizes(x)
    if step is None:
        return x, others
    chunks = (sizes[axis] + (step - 1)) // step
    if not _is_even(x, cut):
        after = [chunks * step - size if i == axis else 0 for i, size in enumerate(sizes)]
        x = op.Pad(x, [*[0] * len(sizes), *after], op.cast_like(neutral, x))
        x = with_shape(x, [*sizes[:axis], chunks * step, *sizes[axis + 1 :]])
    x = op.reshape(x, [*sizes[:axis], chunks, step, *sizes[axis + 1 :]])
    return x, [a + 1 for a in cut.axes]


def _split(op: Builder, node: Node) -> Any:
    x, cut = inputs(node)[0], _cut(node)
    axes = is_nonempty_float(x) and reduced_axes(node)
    # There is nothing to reduce, so save the kernel's launch.
    if axes and all(dims(x)[axis] == 1 for axis in axes):
        x = x * x if node.op_type == "ReduceSumSquare" else x
        return op.reshape(x, _result_sizes(op, node))
    if cut is None:
        return None
    kind = "Sum" if node.op_type in _SUMS else attribute(node, "kind", node.op_type[-3:])
    count = product([op.size(x, axis) for axis in cut.axes])
    x = x * x if node.op_type == "ReduceSumSquare" else x
    x, inner = _in_chunks(op, x, cut, {"Sum": 0, "Max": -math.inf, "Min": math.inf}[kind])
    for stage in (inner, cut.axes[:1]):
        x = op.ReduceSum(x, stage) if kind == "Sum" else extremum(op, x, kind=kind, axes=stage)
    if node.op_type == "ReduceMean":
        x = x / op.cast_like(op.value(count), x)
    return op.reshape(x, _result_sizes(op, node))


def _moments(op: Builder, node: Node) -> Any:
    """Combine the moments of equal chunks, so that the tensor is read from memory only once."""
    x, cut = inputs(node)[0], _cut(node)
    if cut is None or not _is_even(x, cut):
        return expand(op, node)
    x, inner = _in_chunks(op, x, cut, 0)
    means, variances = moments(op, x, axes=inner)
    mean = op.ReduceMean(means, cut.axes[:1])
    offsets = means - mean
    variance = op.ReduceMean(variances + offsets * offsets, cut.axes[:1])
    return [op.reshape(y, _result_sizes(op, node)) for y in (mean, variance)]


def _result_sizes(op: Builder, node: Node) -> list[Size]:
    x, y, axes = inputs(node)[0], node.outputs[0], reduced_axes(node) or []
    sizes = [1 if axis in axes else size for axis, size in enumerate(op.sizes(x))]
    return sizes if rank(y) == rank(x) else [n for i, n in enumerate(sizes) if i not in axes]
