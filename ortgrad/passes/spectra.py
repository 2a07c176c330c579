"""Computing only the bins of a Fourier transform that matter, where a model keeps the lowest modes.

This runs before differentiation, so the transforms in the backward graph shrink too.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from onnx_ir import Graph, Node, Value

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import attribute, dims, inputs, integers, produced_by, rank, scalar
from ortgrad.graph.windows import with_shape
from ortgrad.ops.fourier import fourier, real_fourier, real_fourier_adjoint, sized_transform
from ortgrad.passes.split import free_values

_ALL = math.inf


def trim_spectra(graph: Graph) -> None:
    """Shorten the real transforms whose upper bins are unused, and inverses where they are zero."""
    rules = {"RealFourier": _read_bins, "RealFourierAdjoint": _nonzero_bins}
    if nodes := [node for node in graph if produced_by(node.outputs[0], *rules)]:
        op = Builder(graph)
        for node in nodes:
            rewrite(op, node, rules[node.op_type])
        walk.prune(graph)


def _is_fewer(count: float, x: Value, axis: int) -> bool:
    bins = dims(x)[axis]
    return 0 < count < (bins if isinstance(bins, int) else _ALL)


def _on_other_axes(node: Node, axis: int) -> bool:
    """Whether the node is a transform or a Slice that works only on other axes than `axis`."""
    if node.op_type == "Fourier":
        return attribute(node, "axis") != axis
    axes = integers(node, "axes", 3) if node.op_type == "Slice" else None
    return isinstance(axes, list) and axis not in (i % rank(node.outputs[0]) for i in axes)


def _slice_end(node: Node, axis: int) -> float:
    """The index at which a Slice of just this axis ends, or `_ALL` if that is not fixed."""
    starts, ends, axes, steps = (integers(node, "", position) for position in range(1, 5))
    if not (isinstance(starts, list) and isinstance(ends, list) and isinstance(axes, list)):
        return _ALL
    length = dims(node.outputs[0])[axis]
    plain = len(axes) == 1 and steps in (None, [1]) and min(starts[0], ends[0]) >= 0
    return starts[0] + length if plain and isinstance(length, int) and length else _ALL


def _read_bins(op: Builder, node: Node) -> Any:
    """Shorten a real transform to the bins that its consumers read."""
    axis, between = attribute(node, "axis"), set[Value]()

    def read(x: Value) -> float:
        """How many leading bins of `x` its consumers read."""
        between.add(x)
        ends = [_ALL] * x.is_graph_output()
        for consumer, position in x.uses():
            if consumer.op_type == "DependsOn" or _on_other_axes(consumer, axis):
                passes = position == 0 or consumer.op_type == "Fourier"
                ends += [read(y) for y in consumer.outputs if passes and y not in between]
            else:
                ends.append(_slice_end(consumer, axis) if consumer.op_type == "Slice" else _ALL)
        return max(ends, default=0)

    count = max(map(read, node.outputs))
    transforms = (produced_by(x, "Fourier") for x in between)
    alone = all(between.issuperset(inputs(n)) for n in transforms if n)
    if not alone or not _is_fewer(count, node.outputs[0], axis):
        return None
    for x in between:
        with_shape(x, [*dims(x)[:axis], int(count), *dims(x)[axis + 1 :]])
    return sized_transform(op, real_fourier, inputs(node, 1), axis, int(count))


def _nonzero_bins(op: Builder, node: Node) -> Any:
    """Give an inverse real transform only the leading bins that can be nonzero."""
    axis, (*parts, length), free = attribute(node, "axis"), inputs(node), free_values(op.graph)

    @functools.cache
    def support(x: Value) -> float:
        """The index along the axis from which `x` is known to be zero."""
        producer = x.producer()
        if producer is None or x.shape is None or rank(x) != rank(parts[0]):
            return _ALL
        operands, kind = inputs(producer), producer.op_type
        if dims(x)[axis] == 1:  # It may be broadcast along the axis.
            return _ALL
        if kind == "ConstantOfShape":
            fill = attribute(producer, "value")
            return 0 if fill is None or not fill.numpy().any() else _ALL
        if kind == "Insert" and attribute(producer, "axis") == axis:
            start, length = scalar(operands[2]), dims(operands[1])[axis]
            known = start is not None and isinstance(length, int)
            return max(support(operands[0]), start + length) if known else _ALL
        if kind == "Insert" or (kind == "Fourier" and _on_other_axes(producer, axis)):
            return max(map(support, operands[:2]))
        if (
            kind == "DependsOn"
            or _on_other_axes(producer, axis)
            or (kind == "Mul" and operands[1] in free)
        ):
            return support(operands[0])
        return _ALL

    count: Any = max(map(support, parts))
    if not _is_fewer(count, parts[0], axis):
        return None

    @functools.cache
    def transformed(producer: Node) -> Any:
        return fourier(op, *map(cut, inputs(producer)), axis=attribute(producer, "axis"))

    def cut(x: Value) -> Value:
        """The leading bins of `x`, sliced ahead of any transform of another axis."""
        from_end = axis - rank(parts[0])
        if rank(x) < -from_end or dims(x)[from_end] == 1:
            return x
        producer, sizes = produced_by(x, "Fourier", "Mul"), list(dims(x))
        sizes[from_end] = count
        if producer is None or len(x.uses()) > 1 or x.is_graph_output():
            return with_shape(op.Slice(x, [0], [count], [from_end]), sizes)
        if producer.op_type == "Mul":
            return with_shape(op.Mul(*map(cut, inputs(producer))), sizes)
        return with_shape(transformed(producer)[producer.outputs.index(x)], sizes)

    return real_fourier_adjoint(op, *map(cut, parts), length, axis=axis)
