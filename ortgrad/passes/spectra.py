"""Transforming only the bins that matter, where a model keeps a spectrum's lowest modes.

This runs before the reverse sweep, so the gradients' transforms are as short.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from onnx_ir import Graph, Node, Value

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import attribute, dims, inputs, integers, made_by, rank, scalar
from ortgrad.graph.windows import shaped
from ortgrad.ops.fourier import fourier, real_fourier, real_fourier_adjoint, resized
from ortgrad.passes.split import free_values

_ALL = math.inf


def trim_spectra(graph: Graph) -> None:
    rules = {"RealFourier": _read_bins, "RealFourierAdjoint": _nonzero_bins}
    if nodes := [node for node in graph if made_by(node.outputs[0], *rules)]:
        op = Builder(graph)
        for node in nodes:
            rewrite(op, node, rules[node.op_type])
        walk.prune(graph)


def _is_fewer(count: float, x: Value, axis: int) -> bool:
    bins = dims(x)[axis]
    return 0 < count < (bins if isinstance(bins, int) else _ALL)


def _is_across(node: Node, axis: int) -> bool:
    """Whether it is a transform or a slice of other axes alone."""
    if node.op_type == "Fourier":
        return attribute(node, "axis") != axis
    axes = integers(node, "axes", 3) if node.op_type == "Slice" else None
    return isinstance(axes, list) and axis not in (i % rank(node.outputs[0]) for i in axes)


def _reach(node: Node, axis: int) -> float:
    """Where a Slice of the axis alone ends, if that does not depend on the axis's length."""
    starts, ends, axes, steps = (integers(node, "", position) for position in range(1, 5))
    if not (isinstance(starts, list) and isinstance(ends, list) and isinstance(axes, list)):
        return _ALL
    length = dims(node.outputs[0])[axis]
    plain = len(axes) == 1 and steps in (None, [1]) and min(starts[0], ends[0]) >= 0
    return starts[0] + length if plain and isinstance(length, int) and length else _ALL


def _read_bins(op: Builder, node: Node) -> Any:
    axis, between = attribute(node, "axis"), set[Value]()

    def read(x: Value) -> float:
        """How far along the axis anything reads it."""
        between.add(x)
        ends = [_ALL] * x.is_graph_output()
        for user, position in x.uses():
            if user.op_type == "Tied" or _is_across(user, axis):
                passes = position == 0 or user.op_type == "Fourier"
                ends += [read(y) for y in user.outputs if passes and y not in between]
            else:
                ends.append(_reach(user, axis) if user.op_type == "Slice" else _ALL)
        return max(ends, default=0)

    count = max(map(read, node.outputs))
    transforms = (made_by(x, "Fourier") for x in between)
    alone = all(between.issuperset(inputs(n)) for n in transforms if n)
    if not alone or not _is_fewer(count, node.outputs[0], axis):
        return None
    for x in between:
        shaped(x, [*dims(x)[:axis], int(count), *dims(x)[axis + 1 :]])
    return resized(op, real_fourier, inputs(node, 1), axis, int(count))


def _nonzero_bins(op: Builder, node: Node) -> Any:
    axis, (*parts, length), free = attribute(node, "axis"), inputs(node), free_values(op.graph)

    @functools.cache
    def support(x: Value) -> float:
        """From where on it is zero along the axis."""
        maker = x.producer()
        if maker is None or x.shape is None or rank(x) != rank(parts[0]):
            return _ALL
        given, kind = inputs(maker), maker.op_type
        if dims(x)[axis] == 1:  # It may be repeated along the axis.
            return _ALL
        if kind == "ConstantOfShape":
            fill = attribute(maker, "value")
            return 0 if fill is None or not fill.numpy().any() else _ALL
        if kind == "Insert" and attribute(maker, "axis") == axis:
            start, length = scalar(given[2]), dims(given[1])[axis]
            known = start is not None and isinstance(length, int)
            return max(support(given[0]), start + length) if known else _ALL
        if kind == "Insert" or (kind == "Fourier" and _is_across(maker, axis)):
            return max(map(support, given[:2]))
        if kind == "Tied" or _is_across(maker, axis) or (kind == "Mul" and given[1] in free):
            return support(given[0])
        return _ALL

    count: Any = max(map(support, parts))
    if not _is_fewer(count, parts[0], axis):
        return None

    @functools.cache
    def transformed(maker: Node) -> Any:
        return fourier(op, *map(cut, inputs(maker)), axis=attribute(maker, "axis"))

    def cut(x: Value) -> Value:
        """Its first bins, cut out before any transform of another axis."""
        own = axis - rank(parts[0])
        if rank(x) < -own or dims(x)[own] == 1:
            return x
        maker, sizes = made_by(x, "Fourier", "Mul"), list(dims(x))
        sizes[own] = count
        if maker is None or len(x.uses()) > 1 or x.is_graph_output():
            return shaped(op.Slice(x, [0], [count], [own]), sizes)
        if maker.op_type == "Mul":
            return shaped(op.Mul(*map(cut, inputs(maker))), sizes)
        return shaped(transformed(maker)[maker.outputs.index(x)], sizes)

    return real_fourier_adjoint(op, *map(cut, parts), length, axis=axis)
