"""If, Scan and Loop.

Backward computes each body again, from the states and random draws that the forward node is made
to record, and sweeps that copy. Only what the sweep reads is recorded.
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
from ortgrad.autodiff.sweep import backward, connections
from ortgrad.errors import UnsupportedError
from ortgrad.graph import notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple
from ortgrad.graph.inference import set_partial_shape
from ortgrad.graph.loops import counters, parameter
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
from ortgrad.ops.sequences import add, empty_like, extend, zeros_like
from ortgrad.ops.sums import IN_BLOCKS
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
    reached = [x for x in wrt if any(found[x] for _, _, found in branches.values())]
    if not reached:
        return None
    for inner, replay, found in branches.values():
        inner.finish(*(found[x] or zeros_like(inner, x) for x in reached))
        replay.close(op, lambda inner, value: inner.Identity(_record_in_branch(op, node, value)))
        simplify(inner.graph)
    graphs = {name: inner.graph for name, (inner, _, _) in branches.items()}
    results = as_tuple(op.If(node.inputs[0], _outputs=len(reached), **graphs))
    return [None, *map(dict(zip(reached, results, strict=True)).get, outer)]


def _through_long_sum(
    op: Builder, node: Node, dys: Sequence[Value | None]
) -> dict[Value, Value] | None:
    """An If that only chooses how one node adds has that node's gradient."""
    blocked, stock = attribute(node, "then_branch"), attribute(node, "else_branch")
    if not str(blocked.name).startswith(PREFIX + IN_BLOCKS) or len(stock) != 1:
        return None
    if list(stock.outputs) != list(stock[0].outputs) or not (template := find_template(stock[0])):
        return None
    (same,) = op.copy(stock, {})
    notes.PLAIN_SUM.set(same, False)
    found: dict[Value, Value] = {}
    for x, gradient in checked_gradients(op, same, template, dys):
        found[x] = op.Add(found[x], gradient) if x in found else gradient
    return found


@register_gradient("Scan", since=9)
def scan(op: Builder, node: Node, *dys: Value | None) -> Gradients:
    body, given = attribute(node, "body"), inputs(node)
    count = len(given) - attribute(node, "num_scan_inputs")
    # For each value that a step reads or writes: its stack, and that stack's axis and direction.
    read = dict(zip(body.inputs[count:], _stacks(node, "input", given[count:]), strict=True))
    written = list(_stacks(node, "output", dys[count:]))
    step = _Step(op, node, count, dys)
    series = []

    def take(inner: Builder, stack: Value, axis: int, direction: int) -> Value:
        series.append((stack, axis, 1 - direction))
        inner.graph.inputs.append(parameter(stack, unstacked(partial_shape(stack), axis)))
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
    if not series:  # Something must tell the number of steps.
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

    # Stacking needs one shape throughout.
    uneven = [
        state
        for state, first in zip(body.inputs[2:], initial, strict=True)
        if not is_tensor(state) or state.shape is None or state.shape != first.shape
    ]
    uneven = [value for value in replay.needed() if value in uneven]
    tapes = _tapes(op, node, trips, uneven, record) if uneven else {}

    def fetch(inner: Builder, value: Value) -> Value:
        now = inner.Sub(last, trip)
        return tapes[value](inner, now) if value in tapes else inner.Gather(record(value), now)

    replay.close(op, fetch)
    simplify(inner.graph)
    results = op.Loop(trips, True, *step.initial, body=inner.graph, _outputs=len(step.initial))
    return [None, None, *step.gradients(as_tuple(results))]


class _Step:
    """One step of a backward Scan or Loop.

    It carries the cotangents of `states`, then a running sum for each of the `captured` values,
    and stacks the gradients of `items`. Each list has only what lies between a wanted operand and
    a cotangent. The forward node has `count` states.
    """

    def __init__(self, op: Builder, node: Node, count: int, dys: Sequence[Value | None]) -> None:
        body, given, outer = attribute(node, "body"), inputs(node), captures(node)
        reads, writes = body.inputs, body.outputs
        if node.op_type == "Loop":
            given, reads, writes = given[2:], reads[2:], writes[1:]
        self._reads, self._writes, self._count = list(reads), list(writes), count
        self._sources = sources = [*reads, *outer]
        operands = [*given, *outer]
        links = connections(body, self._writes, sources)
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
            join([partial_shape(reads[i]), partial_shape(writes[i]), partial_shape(given[i])])
            for i in self.states
        ]
        shapes += [partial_shape(x) for x in self.captured]
        self.carried = list(map(parameter, self.initial, shapes))

    def sweep(self, op: Builder, replay: Replay, cotangent: Callable[[int], Value]) -> list[Value]:
        """The step's results. `cotangent(i)` is this step's part of stacked output `i`'s."""
        pairs = [(self._writes[i], dy) for i, dy in zip(self.states, self.carried, strict=False)]
        pairs += [(self._writes[self._count + i], cotangent(i)) for i in self._stacked]
        wrt = [replay[x] for x in self._order()]
        found = backward(op, [_seed(op, replay[y], dy) for y, dy in pairs], wrt)
        totals = dict(zip(self.captured, self.carried[len(self.states) :], strict=True))
        return [
            (add(op, totals[x], dx) if dx else totals[x])
            if x in totals
            else dx or zeros_like(op, x)
            for x, dx in zip(wrt, found, strict=True)
        ]

    def gradients(self, results: Sequence[Value]) -> list[Value | None]:
        """The backward node's outputs, in the order of the forward node's operands."""
        return list(map(dict(zip(self._order(), results, strict=True)).get, self._sources))

    def _order(self) -> list[Value]:
        return [*(self._reads[i] for i in self.states), *self.captured, *self.items]


def _final(node: Node, position: int) -> Value:
    """A state's last value, which the node may have left unnamed."""
    value = node.outputs[position]
    value.name = value.name or fresh_name("state")
    return value


def _bits(flags: Iterable[bool]) -> int:
    return sum(flag << position for position, flag in enumerate(flags))


def _seed(op: Builder, y: Value, dy: Value) -> tuple[Value, Value]:
    """Inside a body, more is known of a result's shape than outside."""
    return y, op.reshape_like(dy, y) if is_tensor(y) and y.shape is not None else dy


def _stacks(node: Node, kind: str, values: Sequence[Any]) -> Iterator[tuple[Value, int, int]]:
    zeros = [0] * len(values)
    axes, directions = (attribute(node, f"scan_{kind}_{a}", zeros) for a in ("axes", "directions"))
    return zip(values, axes, directions, strict=True)


def _record(op: Builder, node: Node, value: Value, length: Dim | None = None) -> Value:
    """Make a Scan or Loop also stack a value of its body."""
    Builder(attribute(node, "body"), op).finish(value)
    for name in ("scan_output_axes", "scan_output_directions"):
        if name in node.attributes:
            node.attributes[name] = ir.AttrInt64s(name, [*attribute(node, name), 0])
    shape = partial_shape(value) if node.op_type == "Scan" else static_part(partial_shape(value))
    return _new_output(node, value, stacked(shape, length))


def _record_in_branch(op: Builder, node: Node, value: Value) -> Value:
    """Make an If also return a value of one branch. The other returns a filler."""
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
    """Run a Loop again, keeping in sequences the states that cannot be stacked.

    The result tells, for each of them, how to read what it held on a given trip.
    """
    body, initial = attribute(node, "body"), inputs(node)[2:]
    if not all(is_tensor(state) or is_sequence(state) for state in states):
        raise UnsupportedError("backward needs the history of a state that is an Optional")
    trip, condition = counters()
    carried = {state: parameter(state, partial_shape(state)) for state in body.inputs[2:]}
    empties = [empty_like(op, state) for state in states]
    tapes = [parameter(empty, None) for empty in empties]
    inner = op.subgraph([trip, condition, *carried.values(), *tapes])
    replay = Replay(inner, body, carried)
    longer, spans = [], []
    for tape, state in zip(tapes, map(replay.__getitem__, states), strict=True):
        if is_sequence(state):  # Sequences do not nest, so its tensors are laid end to end.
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
