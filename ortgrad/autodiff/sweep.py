"""The reverse sweep, which builds a backward graph by calling each node's template."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnx_ir import Node, Value

from ortgrad.autodiff.contract import checked_gradients
from ortgrad.autodiff.registry import differentiable_inputs, find_template
from ortgrad.errors import UnsupportedError
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import expand, rewrite
from ortgrad.graph.partial_shapes import is_sequence, is_tensor
from ortgrad.graph.values import inputs, operator_name, opset, source
from ortgrad.graph.walk import ancestors
from ortgrad.ops.sequences import add, zeros_like


def backward(
    op: Builder, seeds: Iterable[tuple[Value, Value]], wrt: Sequence[Value]
) -> list[Value | None]:
    """Extend `op.graph` with the gradient of each value in `wrt`. None is zero.

    `seeds` pairs values of that graph with their cotangents. `wrt` may name outer values.
    The cotangent of a sequence is a sequence, and that of an optional value is its element's.
    """
    seeds = list(seeds)
    for value, cotangent in seeds:
        if is_sequence(value) and not is_sequence(cotangent):
            raise UnsupportedError(
                f"{value.name!r} is a sequence, which cannot be given a tensor as its cotangent",
                source(node) if (node := value.producer()) else None,
                "Differentiate the tensors that it is made of, or join it with ConcatFromSequence.",
            )
    # Inlining replaces values. An Identity on each seed tracks its replacement.
    pins = [(op.Identity(value), cotangent) for value, cotangent in seeds]
    wrt = _inline_bodies(op, [pin for pin, _ in pins], wrt)
    nodes = list(op.graph)
    outer = op.active, op.source
    op.active = active = dependents(nodes, wrt)
    cotangents = dict(pins)
    for node in reversed(nodes):
        incoming = [cotangents.get(value) if value in active else None for value in node.outputs]
        if all(dy is None for dy in incoming) or not any(
            v in active for v in differentiable_inputs(node)
        ):
            continue
        template = find_template(node)
        if template is None:
            raise _missing(node)
        op.source = source(node)
        for value, gradient in checked_gradients(op, node, template, incoming):
            earlier = cotangents.get(value)
            cotangents[value] = gradient if earlier is None else add(op, earlier, gradient)
    op.active, op.source = outer
    # A sequence gets explicit zeros, since a caller would turn None into a tensor of zeros.
    return [cotangents.get(x) or (None if is_tensor(x) else zeros_like(op, x)) for x in wrt]


def may_be_float(value: Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def dependents(nodes: Iterable[Node], wrt: Iterable[Value]) -> set[Value]:
    """The values in `wrt`, and the float values that depend on them differentiably."""
    active = set(wrt)
    for node in nodes:
        if any(value in active for value in differentiable_inputs(node)):
            active.update(filter(may_be_float, node.outputs))
    return active


def dependency_masks(
    nodes: Iterable[Node], outputs: Sequence[Value], wrt: Sequence[Value]
) -> list[int]:
    """For each output, a bit mask of the values in `wrt` that get a gradient from it, even zero.

    Bit `len(wrt)` is set if the output requires a gradient through a RequiresGradLike node, which
    passes no gradient on.
    """
    reach = {value: 1 << position for position, value in enumerate(wrt)}
    for node in nodes:
        bits = 0
        for value in differentiable_inputs(node):
            bits |= reach.get(value, 0)
        if node.op_type == "RequiresGradLike" and reach.get(inputs(node)[1]):
            bits |= 1 << len(wrt)
        for value in filter(may_be_float, node.outputs):
            reach[value] = reach.get(value, 0) | bits
    return [reach.get(value, 0) for value in outputs]


def _inline_bodies(op: Builder, outputs: list[Value], wrt: Sequence[Value]) -> list[Value]:
    """Inline the nodes that need a gradient and have a body but no template.

    Return `wrt`, with the values that inlining has replaced brought up to date.
    """
    pins = [op.node("Identity", [value], {}) for value in wrt]
    unneeded = set(op.graph) - ancestors(outputs)
    active = set(wrt)
    pinned = set(pins)
    for node in op.graph:
        marked = [use.node for v in node.outputs if v in active for use in v.uses()]
        if node not in unneeded and any(value in active for value in differentiable_inputs(node)):
            if find_template(node) is None and _inline(op, node):
                active.update(pin.inputs[0] for pin in marked if pin in pinned)  # type: ignore[misc]
            else:
                active.update(filter(may_be_float, node.outputs))
    return [value for pin in pins for value in pin.inputs if value is not None]


def _inline(op: Builder, node: Node) -> bool:
    try:
        return rewrite(op, node, expand)
    except UnsupportedError as error:
        error.source = error.source or source(node)
        raise


def _missing(node: Node) -> UnsupportedError:
    domain = f", domain={node.domain!r}" if node.domain else ""
    return UnsupportedError(
        f"no gradient is registered for {operator_name(node)} at opset {opset(node)}",
        source(node),
        f"Add one with @ortgrad.register_gradient({node.op_type!r}{domain}).",
    )
