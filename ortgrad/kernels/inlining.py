"""Deciding which values may reach memory, and folding every other into those that read it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx_ir import DataType, Graph, Node, TensorType, Value

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import (
    DOMAIN,
    attribute,
    dtype,
    inputs,
    integers,
    rank,
    scalar,
    symbolic_value,
)
from ortgrad.kernels import expressions
from ortgrad.kernels.definitions import ALIASES, RULES, Definition, Guard
from ortgrad.kernels.expressions import Apply, Constant, Expression, Load, Position
from ortgrad.kernels.indexing import Axis, Index, Unaligned, broadcast, identity, loops, unflatten
from ortgrad.kernels.members import Member, Schedule
from ortgrad.kernels.memory import REGISTERS
from ortgrad.kernels.pointwise import COSTLY
from ortgrad.kernels.polynomial import Size, product
from ortgrad.kernels.reducers import Extreme, FirstExtreme, Moments, Reducer, Sum
from ortgrad.kernels.sizes import Sizes

REDUCTIONS = (
    "ArgExtremum", "Extremum", "Moments", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum",
    "ReduceSumSquare",
)  # fmt: skip
FUSIBLE = frozenset((*RULES, *REDUCTIONS))
_VIEWS = frozenset((*ALIASES, "Cast", "ConstantOfShape", "Expand", "Slice", "Split", "Transpose"))
_ONCE_EACH = frozenset((*ALIASES, *REDUCTIONS, "Concat", "Pad", "Slice", "Split", "Transpose"))
# In instructions: what may be computed once for each reader, and what one formula may grow to.
_CHEAP, _COSTLY, _LONGEST = 4, 20, 60


class Inliner:
    def __init__(
        self,
        graph: Graph,
        sizes: Sizes,
        schedules: Mapping[str, type[Schedule]],
        is_on_sizes: Callable[[Node], bool],
        permits: Callable[[Node], bool] | None,
    ) -> None:
        self.sizes, self._schedules, self._is_on_sizes = sizes, schedules, is_on_sizes
        self._definitions: dict[Node, Definition] = {}
        self._guests: dict[Node, Node] = {}  # Nodes that another's kernel computes on its way.
        self.nodes: dict[Node, None] = {}  # Those that kernels take, in order.
        self.subgraphs: list[tuple[Graph, Sizes]] = []  # Each with the sizes that it can read.
        op = Builder(graph)
        for value in sorted(graph.inputs, key=lambda value: symbolic_value(value) is None):
            sizes.learn(op, value)
        for node in list(graph):
            if self._is_plain(node) and self._accepts(node) and (permits is None or permits(node)):
                self.nodes[node] = None
                if host := self._host(node):
                    self._guests[host] = node
            self.subgraphs += [(body, sizes.nested()) for body in walk.subgraphs(node)]
            for value in node.outputs:
                sizes.learn(op, value)
        self._hosted = set(self._guests.values())
        self._stored: set[Value] = set()
        self._choose_stored()
        # For the member being built: its expressions so far, and the nodes that they came from.
        self._found: dict[Any, Expression] = {}
        self._taken: dict[Node, None] = {}

    def members(self) -> list[Member]:
        """Readers go first, since one may find that it needs an operand in memory after all."""
        found = []
        for node in reversed(self.nodes):
            if node in self._definitions and node not in self._hosted:
                stored = [y for y in reversed(node.outputs) if y in self._stored]
                found += [self._member(node, [y]) for y in stored]
            elif node not in self._hosted:
                guest = self._guests.get(node)
                found.append(self._member(node, [*node.outputs, *(guest.outputs if guest else ())]))
        return found[::-1]

    def base(self, value: Value) -> Value:
        while (node := value.producer()) in self.nodes and node.op_type in ALIASES:
            value = inputs(node)[0]
        return value

    def demands(self, value: Value) -> list[Value]:
        """Which of the value and its reshapes a stock node reads, or the graph returns."""
        readers = value.consumers()
        own = value.is_graph_output() or any(node not in self.nodes for node in readers)
        aliases = (n.outputs[0] for n in readers if n in self.nodes and n.op_type in ALIASES)
        return [*[value] * own, *(x for alias in aliases for x in self.demands(alias))]

    def at(self, value: Value, index: Index, guard: Guard = None) -> Expression:
        if (key := (value, index, guard)) not in self._found:
            self._found[key] = self._element(value, index, guard)
        return self._found[key]

    def operand(self, value: Value, shape: Sequence[Size], whole: Sequence[int]) -> Expression:
        total = product(shape)
        index = broadcast(identity(total), shape, self.sizes.shape(value))
        axes = [Axis(product(shape[i + 1 :]), size) for i, size in enumerate(shape)]
        taken = dict(self._taken)
        found = self.at(value, index)
        parts = loops({*expressions.cuts([found]), *(axis.stride for axis in axes)}, total)
        if parts is not None and all(axes[i] in parts or shape[i] == 1 for i in whole):
            return found
        self._taken, self._found = taken, {}
        return self.at(self.in_memory(value), index)

    def in_memory(self, value: Value) -> Value:
        self._stored.add(base := self.base(value))
        return base

    def _element(self, value: Value, index: Index, guard: Guard) -> Expression:
        value = self.base(value)
        node, held = value.producer(), symbolic_value(value)
        if (number := scalar(value)) is not None:
            return Constant(number, REGISTERS[dtype(value)])
        if held and len(held) == 1 and (size := self.sizes.size(held[0])) is not None:
            return Position(Index(offset=size))
        if node in self._definitions and value not in self._stored:
            try:
                found = self._definitions[node](value, index, guard)
                self._taken[node] = None
                return found
            except Unaligned:
                self._stored.add(value)
        return Load(value, index, guard)

    def _member(self, node: Node, outputs: list[Value]) -> Member:
        self._found = {}
        self._taken = {node: None} | ({self._guests[node]: None} if node in self._guests else {})
        member = self._build(node, outputs)
        if not member.schedule and loops(member.cuts, member.total) is None:
            # Its operands' views divide the domain in ways that no one nest of loops can serve.
            bases = {self.base(x) for x in node.inputs if x is not None}
            assert not self._stored.issuperset(bases)
            self._stored.update(bases)
            return self._member(node, outputs)
        member.taken = list(self._taken)
        return member

    def _build(self, node: Node, outputs: list[Value]) -> Member:
        total = product(self.sizes.shape(outputs[0]))
        if node in self._definitions:
            formula = self._definitions[node](outputs[0], identity(total), None)
            return Member(node, outputs, total, identity(total), [formula])
        if node.op_type in REDUCTIONS:
            return self._reduction(node, outputs)
        schedule = self._schedules[node.op_type](self, node, outputs)
        return Member(node, outputs, total, identity(total), schedule.operands, schedule=schedule)

    def _reduction(self, node: Node, outputs: list[Value]) -> Member:
        x, name, axes = inputs(node)[0], node.op_type, reduced_axes(node) or []
        shape, kind = self.sizes.shape(x), REGISTERS[dtype(x)]
        everywhere, length = identity(product(shape)), product(shape[axis] for axis in axes)
        store = broadcast(everywhere, shape, [1 if i in axes else n for i, n in enumerate(shape)])
        operands, largest = [self.at(x, everywhere)], attribute(node, "kind", name).endswith("Max")
        reducer: Reducer = Sum(kind, length if name == "ReduceMean" else 1)
        if name == "ReduceSumSquare":
            operands = [Apply(lambda x: x * x, *operands)]
        elif name == "Moments":
            reducer = Moments(length)
        elif name == "ArgExtremum":
            around = [product(shape[: axes[0]]), length, product(shape[axes[0] + 1 :])]
            operands.append(Position(unflatten(everywhere, around)[1]))
            reducer = FirstExtreme(kind, largest, length)
        elif name in ("Extremum", "ReduceMax", "ReduceMin"):
            reducer = Extreme(kind, largest)
        return Member(node, outputs, product(shape), store, operands, reducer)

    def _is_plain(self, node: Node) -> bool:
        """Whether it works on tensors whose sizes a kernel can tell, and is no work on sizes."""
        known = node.op_type in FUSIBLE or node.op_type in self._schedules
        if node.domain not in ("", DOMAIN) or not known:
            return False
        values = [x for x in (*node.inputs, *node.outputs) if x is not None]
        values = values[node.op_type == "RandomBits" :]  # Its key has any length.
        for x in values:
            if (
                type(x.type) is not TensorType
                or x.dtype not in REGISTERS
                or not self.sizes.knows(x)
            ):
                return False
        counts = [self.sizes.count(y) for y in node.outputs]
        if 0 in (*counts, self.sizes.count(values[0])) and node.op_type != "ConstantOfShape":
            return False
        return 0 not in counts and not self._is_on_sizes(node)

    def _accepts(self, node: Node) -> bool:
        if node.op_type in REDUCTIONS:
            x, axes = inputs(node)[0], reduced_axes(node)
            real = x.dtype in (DataType.FLOAT, DataType.DOUBLE)
            return real and any(self.sizes.shape(x)[axis] != 1 for axis in axes or ())
        if definition := node.op_type in RULES and RULES[node.op_type](self, node):
            self._definitions[node] = definition
            return True
        schedule = self._schedules.get(node.op_type)
        return schedule is not None and schedule.accepts(self.sizes, node)

    def _host(self, node: Node) -> Node | None:
        """The search that also finds this maximum, or the product that also has this bias's sum."""
        x = inputs(node)[0]
        for other in x.consumers() if node.op_type in ("GatherElements", "ReduceSum") else ():
            if other not in self.nodes or other.inputs[0] is not x or other in self._guests:
                continue
            if node.op_type == "GatherElements":
                fits = other.op_type == "ArgExtremum" and node.inputs[1] is other.outputs[0]
                axes = reduced_axes(other) if fits else None
            else:
                axes = [0] if other.op_type == "Gemm" and attribute(other, "transA") else None
            if axes and axes == reduced_axes(node):
                return other
        return None

    def _choose_stored(self) -> None:
        readings: dict[Value, int] = {}  # How many times each element would be computed.
        limits: dict[Value, int] = {}  # How much work may be repeated for it.
        for node in reversed(self.nodes):
            passes_on = node.op_type in _VIEWS and node.op_type != "Cast"
            for position, x in enumerate(node.inputs if node not in self._hosted else ()):
                if x is not None and x not in node.inputs[:position]:
                    own = max(readings.get(y, 1) for y in node.outputs) if passes_on else 1
                    readings[x] = readings.get(x, 0) + own
                    later = [
                        limits.get(y, _LONGEST) for y in node.outputs if node.op_type in _VIEWS
                    ]
                    limits[x] = min(limits.get(x, _LONGEST), self._limit(node, position), *later)
        work: dict[Value, int] = {}
        sources: dict[Value, set[Value]] = {}
        for node in self.nodes:
            given = [x for x in node.inputs if x is not None and scalar(x) is None]
            for y in node.outputs:
                large = [x for x in given if self.sizes.count(x) == self.sizes.count(y)]
                total = _work(node) + sum(work.get(x, 0) for x in set(given))
                read = set().union(*(sources.get(x, {x}) for x in large))
                repeated = readings.get(y, 1) > 1 and len(read) > (total <= _CHEAP)
                dear = total > limits.get(y, _LONGEST) or repeated
                whole = node not in self._definitions or node in self._hosted
                if node.op_type not in ALIASES and (whole or dear or self.demands(y)):
                    self._stored.add(y)
                else:
                    work[y], sources[y] = total, read

    def _limit(self, node: Node, position: int) -> int:
        """How much of an operand's work the node may do over again."""
        if node not in self._definitions and node.op_type in self._schedules:
            return 0 if position in self._schedules[node.op_type].rereads else _LONGEST
        x, y = inputs(node)[position], node.outputs[0]
        if node.op_type in _ONCE_EACH or self.sizes.count(x) in (1, self.sizes.count(y), None):
            return _LONGEST
        # What is the same along a row is computed once for that row.
        source = list(itertools.dropwhile(lambda size: size == 1, self.sizes.shape(x)[::-1]))[::-1]
        by_row = rank(x) == rank(y) and source == self.sizes.shape(y)[: len(source)]
        return _COSTLY - 1 if by_row or node.op_type.startswith("Gather") else 1


def _work(node: Node) -> int:
    if node.op_type in _VIEWS:
        return 0
    if node.op_type in COSTLY or node.op_type == "RandomBits":
        return _COSTLY
    return 2 * len(node.inputs) if node.op_type in ("Concat", "Gather", "GatherElements") else 1


def reduced_axes(node: Node) -> list[int] | None:
    x = inputs(node)[0]
    if node.op_type in ("ArgExtremum", "GatherElements"):
        return [attribute(node, "axis", 0) % rank(x)]
    axes = integers(node, "axes", 1)
    if isinstance(axes, Value):
        return None
    every = range(0 if attribute(node, "noop_with_empty_axes") else rank(x))
    return sorted(axis % rank(x) for axis in axes or every)
