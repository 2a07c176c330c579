"""Avoiding the CUDA kernels that upload a table through pinned host memory.

ONNX Runtime 1.32 frees that memory only in a run that ends by synchronizing, so any
other run leaks it. A graph that still has such a kernel is marked, and its runs do synchronize.
"""

from __future__ import annotations

import functools
import itertools
import re
from typing import Any

from onnx_ir import DataType, Graph, Node, Value

from ortgrad.graph import notes, walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple, rewrite
from ortgrad.graph.sizes import Size, product
from ortgrad.graph.values import attribute, attributes, dims, dtype, inputs, rank
from ortgrad.graph.windows import as_sizes
from ortgrad.ops.indexing import expand_along
from ortgrad.passes.simplify import Rule
from ortgrad.targets.cuda.placement import sizes_on_host
from ortgrad.targets.cuda.ranks import broadcast_sizes, expanded

# Concat and Split need no table for up to this many parts of equal length.
_MOST_PARTS = 32
# From this release, Concat's parts may also differ in length.
_UNEVEN_SINCE = (1, 31, 1)
_FEW_SCATTERS = 4
# These make the host wait anyway, and they or their bodies may upload tables.
_WAITING = re.compile(r"If|Loop|.*Sequence.*|NonMaxSuppression")


def avoid_pinned_memory(graph: Graph, release: tuple[int, ...]) -> None:
    """Rewrite the Concats, Splits and products that would use it. `release` is ONNX Runtime's."""
    uneven, on_host = release >= _UNEVEN_SINCE, sizes_on_host(graph)
    rules: dict[str, Rule] = {
        "Concat": functools.partial(_concat, uneven),
        "Split": _split,
        "MatMul": _matmul,
        "FusedMatMul": _matmul,
    }
    pins = any(_WAITING.fullmatch(node.op_type) for node in graph.all_nodes())
    for body in walk.all_graphs(graph) if not pins else ():
        op = Builder(body)
        for node in [n for n in body if n.op_type in rules and n.outputs[0] not in on_host]:
            if all(x.shape is not None for x in (*inputs(node), *node.outputs)):
                rewrite(op, node, rules[node.op_type])
            else:
                pins = True
    walk.prune(graph)
    notes.PINS.set(graph, pins)


def _needs_no_table(uneven: bool, parts: Any, axis: int) -> bool:
    """Whether a Concat or a Split of these parts needs no table."""
    return len(parts) <= _MOST_PARTS and (uneven or len({dims(x)[axis] for x in parts}) == 1)


def _groups(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _concat(uneven: bool, op: Builder, node: Node) -> Any:
    parts, axis = inputs(node), attribute(node, "axis") % rank(node.outputs[0])
    return None if _needs_no_table(uneven, parts, axis) else _joined(uneven, op, parts, axis)


def _joined(uneven: bool, op: Builder, parts: list[Value], axis: int) -> Value:
    """The parts joined by Concats that need no table, or else by scatters into zeros."""
    if _needs_no_table(uneven, parts, axis):
        return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=axis)
    size = _MOST_PARTS if _needs_no_table(uneven, parts[:_MOST_PARTS], axis) else _FEW_SCATTERS
    if len(parts) > size:
        groups = [_joined(uneven, op, group, axis) for group in _groups(parts, size)]
        return _joined(uneven, op, groups, axis)
    sizes = op.sizes(parts[0])
    ends = list(itertools.accumulate((op.size(x, axis) for x in parts), initial=0))
    outer, inner = product(sizes[:axis]), product(sizes[axis + 1 :])
    y = op.Expand(op.const(0, dtype(parts[0])), [outer, ends[-1], inner])
    for x, (start, end) in zip(parts, itertools.pairwise(ends), strict=True):
        rows = op.reshape(x, [outer, op.size(x, axis), inner])
        positions = op.Range(*(op.value(n, DataType.INT64) for n in (start, end, 1)))
        y = op.ScatterElements(y, expand_along(op, positions, rows, 1), rows, axis=1)
    return op.reshape(y, [*sizes[:axis], ends[-1], *sizes[axis + 1 :]])


def _split(op: Builder, node: Node) -> Any:
    x, parts = inputs(node)[0], list(node.outputs)
    axis = attribute(node, "axis", 0) % rank(x)
    if _needs_no_table(False, parts, axis):
        return None
    # A part's length cannot be read from the part, which this node produces.
    lengths: list[Any] = [op.resolve(dims(y)[axis]) for y in parts]
    if any(length is None for length in lengths):
        lengths = _lengths(op, node, op.size(x, axis))
    results: list[Value] = []
    start, even = 0, len({dims(y)[axis] for y in parts}) == 1
    for group in _groups(lengths, _MOST_PARTS if even else 1):
        rows = op.Slice(x, [start], [start := start + sum(group)], [axis])
        if len(group) > 1:
            rows = op.Split(rows, group, axis=axis, _outputs=len(group))
        results += as_tuple(rows)
    return results


def _lengths(op: Builder, node: Node, total: Size) -> list[Size]:
    """The lengths of a Split's parts, from its operands."""
    count, split = len(node.outputs), inputs(node, 2)[1]
    if split is not None:
        return as_sizes(op, split, count)
    each = (total + count - 1) // count
    return [*[each] * (count - 1), total - each * (count - 1)]


def _matmul(op: Builder, node: Node) -> Any:
    """Expand the operands' batch axes, since a product that broadcasts them uploads a table.

    cuBLAS needs none for equal batch axes, or for a batch times a single matrix on the right.
    """
    (a, b), y = inputs(node), node.outputs[0]
    if min(rank(a), rank(b)) > 1 and dims(b)[:-2] in ((), dims(a)[:-2]):
        return None
    # A vector is a matrix of one row on the left, or one column on the right.
    added = [axis for axis, x in ((-2, a), (-1, b)) if rank(x) == 1]
    a, b = (op.Unsqueeze(x, [axis]) if rank(x) == 1 else x for axis, x in ((0, a), (1, b)))
    batch = broadcast_sizes(op, [op.sizes(x)[:-2] for x in (a, b)])
    a = expanded(op, a, [*batch, *op.sizes(a)[-2:]])
    b = expanded(op, b, [*batch, *op.sizes(b)[-2:]]) if rank(b) > 2 else b
    result = op.emit(node.op_type, a, b, _domain=node.domain, **attributes(node))
    result.type = y.type
    return op.Squeeze(result, added) if added else result
