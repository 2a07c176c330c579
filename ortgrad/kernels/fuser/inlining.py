"""Choosing the values that may be stored, and inlining all others into their consumers."""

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
from ortgrad.kernels.codegen.pointers import REGISTERS
from ortgrad.kernels.codegen.pointwise import COSTLY
from ortgrad.kernels.codegen.reducers import Extreme, FirstExtreme, Moments, Reducer, Sum
from ortgrad.kernels.fuser.element_rules import ALIASES, RULES, Definition, Guard
from ortgrad.kernels.fuser.group_members import Member, Schedule
from ortgrad.kernels.symbolic import expressions
from ortgrad.kernels.symbolic.expressions import Apply, Constant, Expression, Load, Position
from ortgrad.kernels.symbolic.indexing import (
    Axis,
    Index,
    Unaligned,
    broadcast,
    identity,
    loops,
    unflatten,
)
from ortgrad.kernels.symbolic.polynomial import Size, product
from ortgrad.kernels.symbolic.sizes import Sizes

REDUCTIONS = (
    "ArgExtremum", "Extremum", "Moments", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum",
    "ReduceSumSquare",
)  # fmt: skip
FUSIBLE = frozenset((*RULES, *REDUCTIONS))
_VIEWS = frozenset((*ALIASES, "Cast", "ConstantOfShape", "Expand", "Slice", "Split", "Transpose"))
_READ_ONCE = frozenset((*ALIASES, *REDUCTIONS, "Concat", "Pad", "Slice", "Split", "Transpose"))
# Costs in instructions: a formula that each consumer may recompute, a function such as Exp, and the
# largest formula that inlining may build.
_CHEAP, _COSTLY, _MAX_COST = 4, 20, 60


class Inliner:
    """Turns the fusible nodes of a graph into members."""

    def __init__(
        self,
        graph: Graph,
        sizes: Sizes,
        schedules: Mapping[str, type[Schedule]],
        computes_sizes: Callable[[Node], bool],
        permits: Callable[[Node], bool] | None,
    ) -> None:
        self.sizes, self._schedules, self._computes_sizes = sizes, schedules, computes_sizes
        self._definitions: dict[Node, Definition] = {}
        # Maps a node to another node whose result its kernel computes as a by-product.
        self._by_products: dict[Node, Node] = {}
        self.nodes: dict[Node, None] = {}  # The nodes that kernels will replace, in graph order.
        # Each subgraph, with the sizes that are visible in it.
        self.subgraphs: list[tuple[Graph, Sizes]] = []
        op = Builder(graph)
        for value in sorted(graph.inputs, key=lambda value: symbolic_value(value) is None):
            sizes.learn(op, value)
        for node in list(graph):
            if (
                self._is_candidate(node)
                and self._accepts(node)
                and (permits is None or permits(node))
            ):
                self.nodes[node] = None
                if main := self._main_node(node):
                    self._by_products[main] = node
            self.subgraphs += [(body, sizes.nested()) for body in walk.subgraphs(node)]
            for value in node.outputs:
                sizes.learn(op, value)
        self._by_product_nodes = set(self._by_products.values())
        self._stored: set[Value] = set()
        self._choose_stored()
        # The expressions of the member being built, and the nodes that were inlined for them.
        self._expressions: dict[Any, Expression] = {}
        self._inlined: dict[Node, None] = {}

    def members(self) -> list[Member]:
        """Return the members in graph order.

        Consumers are built first, because building one may force an operand into memory after all.
        """
        built = []
        for node in reversed(self.nodes):
            if node in self._definitions and node not in self._by_product_nodes:
                stored = [y for y in reversed(node.outputs) if y in self._stored]
                built += [self._member(node, [y]) for y in stored]
            elif node not in self._by_product_nodes:
                by_product = self._by_products.get(node)
                outputs = [*node.outputs, *(by_product.outputs if by_product else ())]
                built.append(self._member(node, outputs))
        return built[::-1]

    def base(self, value: Value) -> Value:
        """Return the value that this one is a reshape of, looking through fused reshapes only."""
        while (node := value.producer()) in self.nodes and node.op_type in ALIASES:
            value = inputs(node)[0]
        return value

    def external_uses(self, value: Value) -> list[Value]:
        """Return those of the value and its reshapes that unfused nodes or graph outputs use."""
        consumers = value.consumers()
        is_external = value.is_graph_output() or any(node not in self.nodes for node in consumers)
        aliases = (n.outputs[0] for n in consumers if n in self.nodes and n.op_type in ALIASES)
        return [
            *[value] * is_external,
            *(x for alias in aliases for x in self.external_uses(alias)),
        ]

    def at(self, value: Value, index: Index, guard: Guard = None) -> Expression:
        if (key := (value, index, guard)) not in self._expressions:
            self._expressions[key] = self._element(value, index, guard)
        return self._expressions[key]

    def operand(self, value: Value, shape: Sequence[Size], uncut: Sequence[int]) -> Expression:
        total = product(shape)
        index = broadcast(identity(total), shape, self.sizes.shape(value))
        axes = [Axis(product(shape[i + 1 :]), size) for i, size in enumerate(shape)]
        inlined = dict(self._inlined)
        expression = self.at(value, index)
        parts = loops({*expressions.cuts([expression]), *(axis.stride for axis in axes)}, total)
        if parts is not None and all(axes[i] in parts or shape[i] == 1 for i in uncut):
            return expression
        self._inlined, self._expressions = inlined, {}
        return self.at(self.in_memory(value), index)

    def in_memory(self, value: Value) -> Value:
        self._stored.add(base := self.base(value))
        return base

    def _element(self, value: Value, index: Index, guard: Guard) -> Expression:
        value = self.base(value)
        node, elements = value.producer(), symbolic_value(value)
        if (number := scalar(value)) is not None:
            return Constant(number, REGISTERS[dtype(value)])
        if elements and len(elements) == 1 and (size := self.sizes.size(elements[0])) is not None:
            return Position(Index(offset=size))
        if node in self._definitions and value not in self._stored:
            try:
                expression = self._definitions[node](value, index, guard)
                self._inlined[node] = None
                return expression
            except Unaligned:
                self._stored.add(value)
        return Load(value, index, guard)

    def _member(self, node: Node, outputs: list[Value]) -> Member:
        self._expressions, self._inlined = {}, {node: None}
        if node in self._by_products:
            self._inlined[self._by_products[node]] = None
        member = self._build(node, outputs)
        if not member.schedule and loops(member.cuts, member.total) is None:
            # The operands' views cut the domain in incompatible ways, so no single loop nest works.
            bases = {self.base(x) for x in node.inputs if x is not None}
            assert not self._stored.issuperset(bases)
            self._stored.update(bases)
            return self._member(node, outputs)
        member.fused_nodes = list(self._inlined)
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

    def _is_candidate(self, node: Node) -> bool:
        """Return whether the node works on non-empty tensors of known sizes, and not on sizes."""
        known = node.op_type in FUSIBLE or node.op_type in self._schedules
        if node.domain not in ("", DOMAIN) or not known:
            return False
        values = [x for x in (*node.inputs, *node.outputs) if x is not None]
        # The key of RandomBits may have any length.
        values = values[node.op_type == "RandomBits" :]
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
        return 0 not in counts and not self._computes_sizes(node)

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

    def _main_node(self, node: Node) -> Node | None:
        """Return a node whose kernel can also compute this node, if there is one.

        An ArgExtremum also finds the value that a GatherElements would read, and the Gemm for a
        weight's gradient also sums the bias's gradient.
        """
        x = inputs(node)[0]
        for other in x.consumers() if node.op_type in ("GatherElements", "ReduceSum") else ():
            if other not in self.nodes or other.inputs[0] is not x or other in self._by_products:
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
        """Mark the values that are used externally, or are impossible or costly to inline."""
        # How many times each element would be computed if it were inlined.
        uses: dict[Value, int] = {}
        limits: dict[Value, int] = {}  # The highest cost at which each value may be inlined.
        for node in reversed(self.nodes):
            passes_on = node.op_type in _VIEWS and node.op_type != "Cast"
            for position, x in enumerate(node.inputs if node not in self._by_product_nodes else ()):
                if x is not None and x not in node.inputs[:position]:
                    count = max(uses.get(y, 1) for y in node.outputs) if passes_on else 1
                    uses[x] = uses.get(x, 0) + count
                    downstream = [
                        limits.get(y, _MAX_COST) for y in node.outputs if node.op_type in _VIEWS
                    ]
                    limits[x] = min(
                        limits.get(x, _MAX_COST), self._recompute_limit(node, position), *downstream
                    )
        costs: dict[Value, int] = {}
        # The full-size tensors that an inlined value loads.
        sources: dict[Value, set[Value]] = {}
        for node in self.nodes:
            operands = [x for x in node.inputs if x is not None and scalar(x) is None]
            for y in node.outputs:
                large = [x for x in operands if self.sizes.count(x) == self.sizes.count(y)]
                total = _cost(node) + sum(costs.get(x, 0) for x in set(operands))
                loaded = set().union(*(sources.get(x, {x}) for x in large))
                # A value with several uses is recomputed only if it loads no full-size tensor, or
                # if it is cheap and loads just one.
                repeated = uses.get(y, 1) > 1 and len(loaded) > (total <= _CHEAP)
                costly = total > limits.get(y, _MAX_COST) or repeated
                opaque = node not in self._definitions or node in self._by_product_nodes
                if node.op_type not in ALIASES and (opaque or costly or self.external_uses(y)):
                    self._stored.add(y)
                else:
                    costs[y], sources[y] = total, loaded

    def _recompute_limit(self, node: Node, position: int) -> int:
        """Return the highest cost at which an operand may be inlined into the node."""
        if node not in self._definitions and node.op_type in self._schedules:
            return 0 if position in self._schedules[node.op_type].rereads else _MAX_COST
        x, y = inputs(node)[position], node.outputs[0]
        if node.op_type in _READ_ONCE or self.sizes.count(x) in (1, self.sizes.count(y), None):
            return _MAX_COST
        # A value that is constant along a row is computed only once per row.
        source = list(itertools.dropwhile(lambda size: size == 1, self.sizes.shape(x)[::-1]))[::-1]
        by_row = rank(x) == rank(y) and source == self.sizes.shape(y)[: len(source)]
        return _COSTLY - 1 if by_row or node.op_type.startswith("Gather") else 1


def _cost(node: Node) -> int:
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
