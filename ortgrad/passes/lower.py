"""Lowering to standard operators that ONNX Runtime computes correctly."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from onnx_ir import DataType, Graph, Node

from ortgrad.graph import notes, walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import expand, needs_lowering, rewrite
from ortgrad.graph.shape_rules import subscripts
from ortgrad.graph.sizes import minimum
from ortgrad.graph.values import (
    DOMAIN,
    attribute,
    attributes,
    constant,
    dims,
    inputs,
    integers,
)
from ortgrad.graph.windows import declared_window
from ortgrad.ops.axis_lengths import as_size, fit_length, transform_axis
from ortgrad.ops.indexing import flatten_scatter
from ortgrad.ops.norms import all_but_channels, normalize, per_channel, widen
from ortgrad.passes.half import is_half
from ortgrad.passes.simplify import Rule
from ortgrad.passes.upgrade import upgrade
from ortgrad.passes.widening import widen_values


def lower(
    graph: Graph, kernels: Mapping[str, Rule] | None = None, kept: Container[str] = ()
) -> None:
    """Replace every `ortgrad` operator, training-build operator and node of an older opset.

    `kernels` has rules, by operator, that are tried first and are applied again to what they emit.
    They may emit any operator that the runtime has, but a foreign operator with a body stays only
    if it is marked `final`. `ortgrad` operators named in `kept` stay, for a later call to lower.
    """
    walk.prune(graph)
    op = Builder(graph)
    _lower(op, kernels or {}, kept)
    graph.opset_imports.pop(DOMAIN, None)
    graph.opset_imports[""] = op.opset
    for node in graph.all_nodes():
        graph.opset_imports.setdefault(node.domain, 1)
    walk.prune(graph)


def _lower(op: Builder, kernels: Mapping[str, Rule], kept: Container[str]) -> None:
    for node in op.graph:
        rules: list[Rule | None] = []
        if node.domain in ("", DOMAIN) and not notes.FINAL.of(node):
            rules = [upgrade, kernels.get(node.op_type), _WORKAROUNDS.get(node.op_type)]
        stays = node.op_type in kept if node.domain == DOMAIN else notes.FINAL.of(node)
        if needs_lowering(node) and not stays:
            rules.append(expand)
        if not any(rule and rewrite(op, node, rule) for rule in rules):
            node.version = node.version if node.domain else op.opset
            for body in walk.subgraphs(node):
                _lower(Builder(body, op), kernels, kept)


def final(value: Any) -> Any:
    """Mark the value's producer as lowered, so that no rule rewrites it, and return the value."""
    notes.FINAL.set(value.producer(), True)
    return value


def _scatter_nd(op: Builder, node: Node) -> Any:
    """With a reduction, ONNX Runtime 1.32 loses updates to repeated indices across threads."""
    data, indices, updates = inputs(node)
    reduction = attribute(node, "reduction", "none")
    if reduction == "none" or data.shape is None or indices.shape is None:
        return None
    flat = op.ScatterElements(*flatten_scatter(op, data, indices, updates), reduction=reduction)
    return op.reshape_like(flat, data)


def _scatter_elements(op: Builder, node: Node) -> Any:
    """In half precision, ONNX Runtime 1.32's CPU kernel loads but fails on a reduction."""
    if not is_half(node.inputs[0]) or attribute(node, "reduction", "none") == "none":
        return None
    return widen_values(op, node, is_half)


def _batch_normalization(op: Builder, node: Node) -> Any:
    """In training mode, ONNX Runtime 1.32 overwrites an input on CPU and does not load on CUDA."""
    if not attribute(node, "training_mode", 0):
        return None
    operand, scale, bias, *running = inputs(node)
    x, momentum = widen(op, operand), attribute(node, "momentum", 0.9)
    epsilon = attribute(node, "epsilon", 1e-5)
    normal, *batch = normalize(op, x, axes=all_but_channels(x), epsilon=epsilon)
    scale, bias = (per_channel(op, op.cast_like(vector, x), x) for vector in (scale, bias))
    results = [op.cast_like(normal * scale + bias, operand)]
    for old, new in zip(running, batch, strict=True):
        new = op.cast_like(op.reshape_like(new, old), old)
        results.append(old * momentum + new * (1 - momentum))
    return results


def _dft(op: Builder, node: Node) -> Any:
    """ONNX Runtime 1.32's inverse real DFT is wrong unless it gets just `length // 2 + 1` bins."""
    x, length, given_axis = inputs(node, 3)
    if length is None or not (attribute(node, "inverse") and attribute(node, "onesided")):
        return None
    axis = transform_axis(op, node)
    bins = fit_length(op, x, axis, as_size(op, length) // 2 + 1)
    return None if bins is x else final(op.DFT(bins, length, given_axis, inverse=1, onesided=1))


def _einsum(op: Builder, node: Node) -> Any:
    """ONNX Runtime 1.32 infers a subscript's length from its first use, even a broadcast 1."""
    operands = inputs(node)
    if any(x.shape is None for x in operands):
        return None
    terms, result = subscripts(node)
    axes = [list(zip(term, dims(x), strict=True)) for term, x in zip(terms, operands, strict=True)]
    long = {letter for pairs in axes for letter, dim in pairs if dim != 1}
    ones = [[i for i, (c, dim) in enumerate(pairs) if dim == 1 and c in long] for pairs in axes]
    if not any(ones):
        return None
    for i, dropped in enumerate(ones):
        if dropped:
            operands[i] = op.Squeeze(operands[i], dropped)
            terms[i] = "".join(c for axis, c in enumerate(terms[i]) if axis not in dropped)
    return op.Einsum(*operands, equation=f"{','.join(terms)}->{result}")


def _pad(op: Builder, node: Node) -> Any:
    """ONNX Runtime 1.32's optimizer moves a Transpose across a Pad as if it had no `axes`."""
    (x, pads, fill), axes = inputs(node, 3), integers(node, "axes", 3)
    if not isinstance(axes, list) or x.shape is None:
        return None
    listed = {axis % len(x.shape): i for i, axis in enumerate(axes)}
    positions = [
        listed[axis] + side * len(axes) if axis in listed else -1
        for side in range(2)
        for axis in range(len(x.shape))
    ]
    known = constant(pads)
    if known is None:
        return op.Pad(
            x, op.Gather(op.Concat(pads, [0], axis=0), positions), fill, **attributes(node)
        )
    return op.Pad(x, [0 if i < 0 else int(known[i]) for i in positions], fill, **attributes(node))


def _average_pool(op: Builder, node: Node) -> Any:
    """ONNX Runtime up to 1.24 miscounts pads that differ by axis, with `count_include_pad`."""
    x, settings = inputs(node)[0], attributes(node)
    window = declared_window(node, settings["kernel_shape"])
    if x.shape is None or not settings.get("count_include_pad") or settings.get("ceil_mode"):
        return None
    if len(window.kernel) == 1 or len(set(settings.pop("pads", ()))) < 2:
        return None
    return op.AveragePool(op.Pad(x, [0, 0, *window.before, 0, 0, *window.after]), **settings)


def _reverse_sequence(op: Builder, node: Node) -> Any:
    """ONNX Runtime up to 1.27 leaves a sequence of length 0 unwritten, so it gets length 1."""
    x, lengths = inputs(node)
    if x.shape is None:
        return None
    one = op.value(minimum(op.size(x, attribute(node, "time_axis", 0)), 1), DataType.INT64)
    lengths = op.Where(op.Equal(lengths, 0), one, lengths)
    return final(op.ReverseSequence(x, lengths, **attributes(node)))


_WORKAROUNDS: dict[str, Rule] = {
    "AveragePool": _average_pool,
    "Pad": _pad,
    "ReverseSequence": _reverse_sequence,
    "BatchNormalization": _batch_normalization,
    "DFT": _dft,
    "Einsum": _einsum,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
}
