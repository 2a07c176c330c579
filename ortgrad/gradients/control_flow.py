"""Gradients of If, Scan and Loop.

Backward recomputes each body and differentiates that copy. The forward node gets extra outputs,
which record the states and random draws that the copy needs, and no others.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir import Node, Value

from ortgrad.autodiff.contract import checked_gradients
from ortgrad.autodiff.registry import Gradients, find_template, register_gradient
from ortgrad.autodiff.replay import Fetch, Replay
from ortgrad.autodiff.sweep import backward, dependency_masks
from ortgrad.errors import UnsupportedError
from ortgrad.graph import notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple
from ortgrad.graph.inference import set_partial_shape
from ortgrad.graph.loops import body_input, counters
from ortgrad.graph.partial_shapes import (
    PartialShape,
    is_sequence,
    is_tensor,
    join,
    partial_shape,
    stacked,
    static_part,
    unstacked,
)
from ortgrad.graph.values import Dim, attribute, dtype, inputs, rank
from ortgrad.graph.walk import PREFIX, captures, fresh_name, subgraphs
from ortgrad.ops.blocked_sums import IN_BLOCKS
from ortgrad.ops.sequences import add, empty_like, extend, zeros_like
from ortgrad.passes.simplify import simplify


@register_gradient("If")
def if_(op: Builder, node: Node, *dys: Value | None) -> Gradients:
    outer = captures(node)
    if (direct := _through_long_sum(op, node, dys)) is not None:
        return [None, *map(direct.get, outer)]
    wrt = [x for x in outer if op.wants(x)]
    branches = {}
    for name in ("then_branch", "else_branch"):
        body, inner = attribute(node, name), op.subgraph()
        replay = Replay(inner, body)
        seeds = [_seed(inner, replay[y], dy) for y, dy in zip(body.outputs, dys, strict=True) if dy]
        branches[name] = inner, replay, dict(zip(wrt, backward(inner, seeds, wrt), strict=True))
    reached = [x for x in wrt if any(gradients[x] for _, _, gradients in branches.values())]
    if not reached:
        return None
    for inner, replay, gradients in branches.values():
        inner.finish(*(gradients[x] or zeros_like(inner, x) for x in reached))
        replay.close(op, lambda inner, value: inner.Identity(_record_in_branch(op, node, value)))
        simplify(inner.graph)
    graphs = {name: inner.graph for name, (inner, _, _) in branches.items()}
    results = as_tuple(op.If(node.inputs[0], _outputs=len(reached), **graphs))
    return [None, *map(dict(zip(reached, results, strict=True)).get, outer)]


def _through_long_sum(
    op: Builder, node: Node, dys: Sequence[Value | None]
) -> dict[Value, Value] | None:
    """Differentiate an If from `passes/long_sums.py` as the one node that it replaced.

    Such an If only chooses whether to add in blocks. Return None for any other If.
    """
    blocked, stock = attribute(node, "then_branch"), attribute(node, "else_branch")
    if not str(blocked.name).startswith(PREFIX + IN_BLOCKS) or len(stock) != 1:
        return None
    if list(stock.outputs) != list(stock[0].outputs) or not (template := find_template(stock[0])):
        return None
    (copy,) = op.copy(stock, {})
    notes.PLAIN_SUM.set(copy, False)
    gradients: dict[Value, Value] = {}
    for x, gradient in checked_gradients(op, copy, template, dys):
        gradients[x] = gradients[x] + gradient if x in gradients else gradient
    return gradients


@register_gradient("Scan", since=9)
def scan(op: Builder, node: Node, *dys: Value | None) -> Gradients:
    body, operands = attribute(node, "body"), inputs(node)
    count = len(operands) - attribute(node, "num_scan_inputs")
    # For each value that a step reads or writes: its stack, and that stack's axis and direction.
    read = dict(zip(body.inputs[count:], _stacks(node, "input", operands[count:]), strict=True))
    written = list(_stacks(node, "output", dys[count:]))
    step = _Step(op, node, count, dys)
    series = []

    def take(inner: Builder, stack: Value, axis: int, direction: int) -> Value:
        series.append((stack, axis, 1 - direction))
        inner.graph.inputs.append(body_input(stack, unstacked(partial_shape(stack), axis)))
        return inner.graph.inputs[-1]

    def fetch(inner: Builder, value: Value) -> Value:
        stack = read.get(value) or (_record(op, node, value, length), 0, 0)
        return inner.like(inner.Identity(take(inner, *stack)), value)

    if not step.items and not step.initial:
        return None
    first, axis, _ = read[body.inputs[count]]
    length = None if first.shape is None else first.shape[axis]
    inner = op.subgraph(step.carried)
    replay = Replay(inner, body)
    inner.finish(*step.sweep(inner, replay, lambda i: take(inner, *written[i])))
    replay.close(op, fetch)
    if not series:  # A Scan needs at least one scanned input, which sets the number of steps.
        take(inner, *read[body.inputs[count]])
    simplify(inner.graph)
    results = op.Scan(
        *step.initial,
        *(stack for stack, _, _ in series),
        body=inner.graph,
        num_scan_inputs=len(series),
        scan_input_axes=[axis for _, axis, _ in series],
        scan_input_directions=[direction for _, _, direction in series],
        scan_output_axes=[read[x][1] for x in step.items] or None,
        scan_output_directions=[1 - read[x][2] for x in step.items] or None,
        _outputs=len(inner.graph.outputs),
    )
    return step.gradients(as_tuple(results))


@register_gradient("Loop")
def loop(op: Builder, node: Node, *dys: Value | None) -> Gradients:
    body, initial = attribute(node, "body"), inputs(node)[2:]
    count = len(initial)
    step = _Step(op, node, count, dys)
    if not step.initial:
        return None
    record = functools.cache(lambda value: _record(op, node, value))
    trips = op.Size(record(body.inputs[0]))
    last = trips - 1
    trip, condition = counters()
    inner = op.subgraph([trip, condition, *step.carried])
    replay = Replay(inner, body)
    now = inner.Sub(last, trip)
    inner.finish(condition, *step.sweep(inner, replay, lambda i: inner.Gather(dys[count + i], now)))

    # A state can be recorded by stacking only if it is a tensor whose shape never changes.
    unstackable = [
        state
        for state, first in zip(body.inputs[2:], initial, strict=True)
        if not is_tensor(state) or state.shape is None or state.shape != first.shape
    ]
    unstackable = [value for value in replay.needed() if value in unstackable]
    tapes = _tapes(op, node, trips, unstackable, record) if unstackable else {}

    def fetch(inner: Builder, value: Value) -> Value:
        now = inner.Sub(last, trip)
        return tapes[value](inner, now) if value in tapes else inner.Gather(record(value), now)

    replay.close(op, fetch)
    simplify(inner.graph)
    results = op.Loop(trips, True, *step.initial, body=inner.graph, _outputs=len(step.initial))
    return [None, None, *step.gradients(as_tuple(results))]


class _Step:
    """One step of a backward Scan or Loop.

    The step carries the cotangents of `states`, then a running sum of the gradient of each
    `captured` outer value. It stacks the gradients of the scanned `items`. Each list holds only the
    values on a path from a wanted operand to a cotangent. The forward node has `count` states.
    """

    def __init__(self, op: Builder, node: Node, count: int, dys: Sequence[Value | None]) -> None:
        body, arguments, outer = attribute(node, "body"), inputs(node), captures(node)
        reads, writes = body.inputs, body.outputs
        if node.op_type == "Loop":
            arguments, reads, writes = arguments[2:], reads[2:], writes[1:]
        self._reads, self._writes, self._count = list(reads), list(writes), count
        self._sources = sources = [*reads, *outer]
        operands = [*arguments, *outer]
        links = dependency_masks(body, self._writes, sources)
        active = _bits(op.wants(x) for x in operands)
        useful = _bits(dy is not None for dy in dys[:count])
        for link, dy in zip(links[count:], dys[count:], strict=False):
            useful |= 0 if dy is None else link
        for _ in range(count):  # Each round follows the states through one more step.
            for i, link in enumerate(links[:count]):
                active |= bool(link & active) << i
                useful |= link if useful >> i & 1 else 0
        live = [i for i in range(len(sources)) if (active & useful) >> i & 1]
        self._stacked = [i for i, dy in enumerate(dys[count:]) if dy is not None]
        self.states = [i for i in live if i < count]
        self.items = [sources[i] for i in live if count <= i < len(reads)]
        self.captured = [sources[i] for i in live if i >= len(reads)]
        self.initial = [dys[i] or zeros_like(op, _final(node, i)) for i in self.states]
        self.initial += [zeros_like(op, x) for x in self.captured]
        shapes = [
            join([partial_shape(reads[i]), partial_shape(writes[i]), partial_shape(arguments[i])])
            for i in self.states
        ]
        shapes += [partial_shape(x) for x in self.captured]
        self.carried = list(map(body_input, self.initial, shapes))

    def sweep(self, op: Builder, replay: Replay, cotangent: Callable[[int], Value]) -> list[Value]:
        """Emit the step and return its results. `cotangent(i)` is its slice for scan output `i`."""
        pairs = [(self._writes[i], dy) for i, dy in zip(self.states, self.carried, strict=False)]
        pairs += [(self._writes[self._count + i], cotangent(i)) for i in self._stacked]
        wrt = [replay[x] for x in self._order()]
        grads = backward(op, [_seed(op, replay[y], dy) for y, dy in pairs], wrt)
        totals = dict(zip(self.captured, self.carried[len(self.states) :], strict=True))
        return [
            (add(op, totals[x], dx) if dx else totals[x])
            if x in totals
            else dx or zeros_like(op, x)
            for x, dx in zip(wrt, grads, strict=True)
        ]

    def gradients(self, results: Sequence[Value]) -> list[Value | None]:
        """Put the backward node's outputs in the order of the forward node's operands."""
        return list(map(dict(zip(self._order(), results, strict=True)).get, self._sources))

    def _order(self) -> list[Value]:
        return [*(self._reads[i] for i in self.states), *self.captured, *self.items]


def _final(node: Node, position: int) -> Value:
    """Return a state's final value, after naming it if the node omits that output."""
    value = node.outputs[position]
    value.name = value.name or fresh_name("state")
    return value


def _bits(flags: Iterable[bool]) -> int:
    return sum(flag << position for position, flag in enumerate(flags))


def _seed(op: Builder, y: Value, dy: Value) -> tuple[Value, Value]:
    """Pair `y` with its cotangent, reshaped because the body knows the shape better."""
    return y, op.reshape_like(dy, y) if is_tensor(y) and y.shape is not None else dy


def _stacks(node: Node, kind: str, values: Sequence[Any]) -> Iterator[tuple[Value, int, int]]:
    zeros = [0] * len(values)
    axes, directions = (attribute(node, f"scan_{kind}_{a}", zeros) for a in ("axes", "directions"))
    return zip(values, axes, directions, strict=True)


def _record(op: Builder, node: Node, value: Value, length: Dim | None = None) -> Value:
    """Add an output to a Scan or Loop that stacks a value of its body."""
    Builder(attribute(node, "body"), op).finish(value)
    for name in ("scan_output_axes", "scan_output_directions"):
        if name in node.attributes:
            node.attributes[name] = ir.AttrInt64s(name, [*attribute(node, name), 0])
    shape = partial_shape(value) if node.op_type == "Scan" else static_part(partial_shape(value))
    return _new_output(node, value, stacked(shape, length))


def _record_in_branch(op: Builder, node: Node, value: Value) -> Value:
    """Add an output to an If for a value of one branch. The other branch returns a dummy."""
    for body in subgraphs(node):
        inner = Builder(body, op)
        inner.finish(
            value if value.graph is body else inner.full([1] * rank(value), 0, dtype(value))
        )
    return _new_output(node, value, (None,) * rank(value))


def _new_output(node: Node, like: Value, shape: PartialShape) -> Value:
    node.resize_outputs(len(node.outputs) + 1)
    output = node.outputs[-1]
    output.name, output.type = fresh_name("recorded"), ir.TensorType(dtype(like))
    set_partial_shape(output, shape)
    return output


def _tapes(
    op: Builder, node: Node, trips: Value, states: list[Value], record: Callable[[Value], Value]
) -> dict[Value, Fetch]:
    """Run a Loop again, to record in sequences the states that cannot be stacked.

    Return a function for each such state, which reads its value in a given iteration.
    """
    body, initial = attribute(node, "body"), inputs(node)[2:]
    if not all(is_tensor(state) or is_sequence(state) for state in states):
        raise UnsupportedError("backward needs the history of a state that is an Optional")
    trip, condition = counters()
    carried = {state: body_input(state, partial_shape(state)) for state in body.inputs[2:]}
    empties = [empty_like(op, state) for state in states]
    tapes = [body_input(empty, None) for empty in empties]
    inner = op.subgraph([trip, condition, *carried.values(), *tapes])
    replay = Replay(inner, body, carried)
    longer, spans = [], []
    for tape, state in zip(tapes, map(replay.__getitem__, states), strict=True):
        if is_sequence(state):  # Sequences cannot nest, so the state's tensors are appended.
            spans += [inner.SequenceLength(tape), inner.SequenceLength(state)]
            longer.append(extend(inner, tape, spans[-1], functools.partial(_at, state, None)))
        else:
            longer.append(inner.SequenceInsert(tape, state))
    following = [replay[y] for y in body.outputs[1 : len(initial) + 1]]
    inner.finish(condition, *following, *longer, *spans)
    replay.close(op, lambda inner, value: inner.Gather(record(value), trip))
    count = len(inner.graph.outputs) - 1
    results = op.Loop(trips, True, *initial, *empties, body=inner.graph, _outputs=count)
    bounds = iter(results[len(initial) + len(states) :])
    return {
        state: functools.partial(_span, tape, next(bounds), next(bounds))
        if is_sequence(state)
        else functools.partial(_at, tape, None)
        for state, tape in zip(states, results[len(initial) :], strict=False)
    }


def _at(tape: Value, start: Value | None, op: Builder, i: Value) -> Value:
    return op.SequenceAt(tape, i if start is None else start + i)


def _span(tape: Value, starts: Value, lengths: Value, op: Builder, trip: Value) -> Value:
    item = functools.partial(_at, tape, op.Gather(starts, trip))
    return extend(op, empty_like(op, tape), op.Gather(lengths, trip), item)
