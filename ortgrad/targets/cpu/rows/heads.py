"""Fusing a large linear head with its cross-entropy, so that the full logits need never exist."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from onnx_ir import DataType, Graph, Node, Value

from ortgrad.autodiff.registry import has_users_template
from ortgrad.autodiff.sweep import dependents
from ortgrad.graph import notes, walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple, expand, rewrite
from ortgrad.graph.sizes import product
from ortgrad.graph.values import (
    attribute,
    dims,
    dtype,
    inputs,
    integers,
    produced_by,
    rank,
    same_shape,
)
from ortgrad.ops.routing import stop_gradient
from ortgrad.ops.skipped_rows import linear_cross_entropy
from ortgrad.passes.row_index import known_sizes
from ortgrad.passes.simplify import RESHAPES, permutation, simplify
from ortgrad.passes.split import estimated_size
from ortgrad.targets.cpu.rows.axes import matching_axes

FEWEST_CLASSES, FEWEST_LOGITS = 2**10, 2**20


class _Head(NamedTuple):
    product: Node
    # From the logits to the GatherElements, each with its class axis.
    views: list[tuple[Node, int]]


def fuse_heads(graph: Graph, wrt: Sequence[Value]) -> None:
    """Replace each large product, log-softmax and choice of classes by a LinearCrossEntropy."""
    op = Builder(graph)
    # For a second derivative, a head's gradients are differentiated through its body.
    for node in [node for node in graph if produced_by(node.outputs[0], "LinearCrossEntropy")]:
        rewrite(op, node, expand)
    picks = [node for node in graph if produced_by(node.outputs[0], "GatherElements")]
    heads = [(pick, head) for pick in picks if (head := _head(op, pick))]
    active = dependents(graph, wrt) if heads else set()
    for pick, head in heads:
        _fuse(op, pick, head, active)
    if heads:
        walk.prune(graph)
        graph.sort()
        simplify(graph)


def _only_consumer(value: Value, *op_types: str) -> Node | None:
    """The value's consumer, if it has just one and that is one of these operators."""
    consumers = value.consumers()
    alone = len(value.uses()) == 1 and not value.is_graph_output()
    return produced_by(consumers[0].outputs[0], *op_types) if alone else None


def _head(op: Builder, pick: Node) -> _Head | None:
    """The head whose log-softmax this GatherElements picks one class per row from, if any."""
    (logs, classes), views = inputs(pick), list[tuple[Node, int]]()
    if not _only_consumer(logs, "GatherElements") or None in (logs.shape, classes.shape):
        return None
    axis = attribute(pick, "axis", 0) % rank(logs)
    if list(dims(classes)) != [1 if i == axis else dim for i, dim in enumerate(dims(logs))]:
        return None
    logs, axis = _behind_views(op, logs, axis, views)
    softmax = produced_by(logs, "LogSoftmax")
    if not softmax or axis != attribute(softmax, "axis", -1) % rank(logs):
        return None
    if _is_read_elsewhere(_Head(softmax, views)):
        return None
    x, axis = _behind_views(op, inputs(softmax)[0], axis, views)
    node = produced_by(x, "Gemm", "MatMul")
    if not node or axis != 1 or x.dtype not in (DataType.FLOAT, DataType.DOUBLE):
        return None
    if any(map(has_users_template, (node, softmax, pick))) or not is_linear(op, node):
        return None
    (_, w, bias), (rows, count) = inputs(node, 3), dims(x)
    if not w.shape.is_static() or (bias is not None and dims(bias) != (count,)):
        return None
    large = estimated_size(count) >= FEWEST_CLASSES
    large = large and math.prod(map(estimated_size, (rows, count))) >= FEWEST_LOGITS
    return _Head(node, views[::-1]) if large else None


def is_linear(op: Builder, node: Node) -> bool:
    """Whether a Gemm or a MatMul multiplies each row of a matrix by another, with no scaling."""
    a, b = inputs(node, 2)
    plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    matrices = all(x.shape is not None and rank(x) == 2 for x in (a, b, node.outputs[0]))
    return plain and matrices and not attribute(node, "transA") and known_sizes(op, a) is not None


def _behind_views(
    op: Builder, x: Value, axis: int, views: list[tuple[Node, int]]
) -> tuple[Value, int]:
    """Follow the class axis back through views, and add each of them to `views`."""
    while view := produced_by(x, *RESHAPES, "Slice", "Transpose"):
        if known_sizes(op, x) is None or (before := _axis_before(view, axis)) is None:
            break
        views.append((view, axis))
        x, axis = inputs(view)[0], before
    return x, axis


def _axis_before(view: Node, axis: int) -> int | None:
    """The input axis that a view passes on unchanged as `axis`, if there is one."""
    x, y = inputs(view)[0], view.outputs[0]
    if x.shape is None:
        return None
    if view.op_type == "Transpose":
        return (permutation(view) or [])[axis]
    if view.op_type == "Slice":
        axes = integers(view, "axes", 3)
        return axis if isinstance(axes, list) and axis not in [i % rank(x) for i in axes] else None
    runs = matching_axes(dims(x), dims(y))
    return next((old[0] for old, new in runs if new == [axis] and len(old) == 1), None)


def _row_numbers(op: Builder, head: _Head) -> Value | None:
    """The row of the logits that each loss comes from, or None if they come in order."""
    if all(view.op_type in RESHAPES for view, _ in head.views):
        return None
    numbers = op.Unsqueeze(op.arange(op.size(head.product.outputs[0], 0)), [1])
    for view, axis in head.views:
        if view.op_type in RESHAPES:
            sizes = op.sizes(view.outputs[0])
            numbers = op.reshape(numbers, [*sizes[:axis], 1, *sizes[axis + 1 :]])
        else:
            (copy,) = op.copy([view], {inputs(view)[0]: numbers})
            numbers, shape = copy.outputs[0], view.outputs[0].shape.copy()  # type: ignore[union-attr]
            shape[axis], numbers.type = 1, inputs(copy)[0].type
            numbers.shape = shape
    return op.reshape(numbers, [op.numel(numbers)])


def _summed(op: Builder, pick: Node, active: Container[Value]) -> tuple[Node, Value] | None:
    """The sum in `nll_loss` and each row's weight in it, if the picks go only into that sum."""
    picked, factor = pick.outputs[0], None
    last = _only_consumer(picked, "Neg")
    if last and (scaling := _only_consumer(last.outputs[0], "Mul")):
        factor = next(x for x in inputs(scaling) if x is not last.outputs[0])
        last = None if factor in active or not same_shape(factor, picked) else scaling
    kept = last and _only_consumer(last.outputs[0], "KeepWhere")
    total = kept and _only_consumer(kept.outputs[0], "ReduceSum")
    if not kept or not total or rank(total.outputs[0]) or not same_shape(inputs(kept)[1], picked):
        return None
    counts = inputs(kept)[1]
    weights = op.cast_like(counts, picked) if factor is None else op.Where(counts, factor, 0)
    return total, weights


def _is_read_elsewhere(head: _Head) -> bool:
    values = [head.product.outputs[0], *(view.outputs[0] for view, _ in head.views)]
    return any(len(x.uses()) > 1 or x.is_graph_output() for x in values)


def _fuse(op: Builder, pick: Node, head: _Head, active: Container[Value]) -> None:
    (x, w, bias), picked = inputs(head.product, 3), pick.outputs[0]
    wanted = [i for i, value in enumerate((x, w, bias)) if value in active]
    logits: Any = head.product.outputs[0] if _is_read_elsewhere(head) else None
    if logits and not wanted:
        return
    op.source = notes.SOURCE.of(head.product)
    if (numbers := _row_numbers(op, head)) is not None:
        x, logits = op.Gather(x, numbers), logits and op.Gather(logits, numbers)
    w = w if attribute(head.product, "transB") else op.Transpose(w, perm=[1, 0])
    column, summed = [product(op.sizes(picked)), 1], _summed(op, pick, active)
    weights = op.reshape(summed[1], column) if summed else op.full(column, 1, dtype(picked))
    operands = (
        x,
        w,
        op.reshape(inputs(pick)[1], column),
        weights,
        bias,
        logits and stop_gradient(op, logits),
    )
    # For a sum, the same pass computes the gradients, so the logits are not computed twice.
    losses = as_tuple(linear_cross_entropy(op, *operands, gradients=wanted if summed else []))[0]
    if summed:
        rewrite(op, summed[0], lambda op, _: op.ReduceSum(losses, keepdims=0))
    else:
        rewrite(op, pick, lambda op, _: op.reshape_like(op.Neg(losses), picked))
