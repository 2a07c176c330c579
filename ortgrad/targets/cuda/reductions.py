"""Cutting a long reduction of few rows in two, so that the first half fills the GPU."""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Graph, Node, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.sizes import Size, product
from ortgrad.graph.values import attribute, dims, inputs, rank
from ortgrad.graph.walk import all_graphs, prune
from ortgrad.graph.windows import shaped
from ortgrad.kernels.inlining import reduced_axes
from ortgrad.kernels.triton.sweeps import SEGMENT
from ortgrad.ops.extrema import extremum
from ortgrad.passes.split import estimated_size

_ENOUGH_BLOCKS = 256  # About two for each multiprocessor of a large GPU.
# In elements. One block takes some ten microseconds over the first, and a launch about half that.
_LONGEST, _SHORTEST = 2**16, 2**13
_SUMS = ("ReduceMean", "ReduceSum", "ReduceSumSquare")


def split_reductions(graph: Graph) -> None:
    for body in all_graphs(graph):
        op = Builder(body)
        for node in body:
            if node.op_type in (*_SUMS, "Extremum", "ReduceMax", "ReduceMin"):
                rewrite(op, node, _split)
    prune(graph)


def _split(op: Builder, node: Node) -> Any:
    x, y = inputs(node)[0], node.outputs[0]
    real = x.dtype in (DataType.FLOAT, DataType.DOUBLE) and x.shape is not None and 0 not in x.shape
    axes = [axis for axis in (real and reduced_axes(node)) or () if dims(x)[axis] != 1]
    if not axes:
        return None
    lengths = list(map(estimated_size, dims(x)))
    work = math.prod(lengths[axis] for axis in axes) * min(
        math.prod(lengths[axes[-1] + 1 :]), SEGMENT
    )
    blocks = math.prod(lengths) // work
    # A guess at a size that varies may be far too small.
    varies = not all(isinstance(dims(x)[axis], int) for axis in axes)
    if blocks >= _ENOUGH_BLOCKS or work <= (_SHORTEST // 8 if varies else _LONGEST):
        return None
    wanted = max(min(4 * _ENOUGH_BLOCKS // blocks, work // _SHORTEST), 2)
    kind = "Sum" if node.op_type in _SUMS else attribute(node, "kind", node.op_type[-3:])
    count, first = product([op.size(x, axis) for axis in axes]), axes[0]
    x = op.Mul(x, x) if node.op_type == "ReduceSumSquare" else x
    if len(axes) > 1 and (varies or wanted // 4 <= lengths[first] <= 4 * wanted):
        inner = axes[1:]
    else:
        step = -(-lengths[first] // wanted)
        step = max(_SHORTEST * lengths[first] // work, 1) if varies else step
        x = _in_chunks(op, x, first, step, {"Sum": 0, "Max": -math.inf, "Min": math.inf}[kind])
        inner = [axis + 1 for axis in axes]
    for stage in (inner, [first]):
        x = op.ReduceSum(x, stage) if kind == "Sum" else extremum(op, x, kind=kind, axes=stage)
    if node.op_type == "ReduceMean":
        x = op.Div(x, op.cast_like(op.value(count), x))
    return op.reshape(x, _result_sizes(op, node, y))


def _in_chunks(op: Builder, x: Value, axis: int, step: int, neutral: float) -> Value:
    """An axis as two, of which the second has about `step` elements."""
    sizes = op.sizes(x)
    length = sizes[axis]
    if isinstance(length, int):
        near = (n for n in range(step, 2 * step + 1) if length % n == 0)
        step = next(near, step)
    chunks = (length + (step - 1)) // step
    if not isinstance(length, int) or length % step:
        after = [chunks * step - length if i == axis else 0 for i in range(len(sizes))]
        x = op.Pad(x, [*[0] * len(sizes), *after], op.cast_like(neutral, x))
        x = shaped(x, [*sizes[:axis], chunks * step, *sizes[axis + 1 :]])
    return op.reshape(x, [*sizes[:axis], chunks, step, *sizes[axis + 1 :]])


def _result_sizes(op: Builder, node: Node, y: Value) -> list[Size]:
    x, axes = inputs(node)[0], reduced_axes(node) or []
    sizes = [1 if axis in axes else size for axis, size in enumerate(op.sizes(x))]
    return sizes if rank(y) == rank(x) else [n for i, n in enumerate(sizes) if i not in axes]
