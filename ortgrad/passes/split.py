"""Deciding what the forward graph saves for the backward graph, and what backward recomputes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Container, Sequence
from typing import NamedTuple

from onnx_ir import Graph, Node, Value

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.inference import expression
from ortgrad.graph.partial_shapes import is_tensor
from ortgrad.graph.values import (
    DOMAIN,
    HALF,
    Dim,
    constant,
    inputs,
    is_float,
    look_through,
    produced_by,
    symbolic_value,
)
from ortgrad.passes.simplify import RANDOM, RESHAPES

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_PRODUCTS = (
    "ChannelsLastConv", "Conv", "ConvTranspose", "Einsum", "Gemm", "GemmOnRows", "GroupedOuter",
    "GroupedProduct", "MatMul",
)  # fmt: skip
_MARKERS = ("StopGradient", "StraightThrough", "DependsOn", "RequiresGradLike", "WithSlopes")
_NORMS = ("GroupNorm", "LayerNorm", "LayerNormalization", "RmsNorm")
_ONE_PASS = frozenset((
    "Add", "Cast", "Gelu", *_NORMS, "Mul", "Neg", "Relu", "ScaleWhere", "Silu", "Sub",
))  # fmt: skip
# In bytes. A smaller value is always saved, and a smaller input may be copied for recomputation.
_WORTH_DROPPING, _WORTH_COPYING = 2**12, 2**16
_TYPICAL_SIZE = 48  # The guess for a symbolic size.


class Cost(NamedTuple):
    """The cost of recomputing a value, in products with weights and in passes over memory."""

    products: float
    passes: float


_NOTHING, _NEVER = Cost(0, 0), Cost(math.inf, math.inf)


class Costs(NamedTuple):
    """How much a target is willing to recompute in backward, in order to save less."""

    default: Cost = Cost(0, 1)
    # The limit with `recompute`. With one product, a transformer saves just its residual stream.
    with_recompute: Cost = Cost(1, 24)
    free_views: bool = False  # Whether kernels read a transposed or split tensor without a copy.
    # The `payoff` of `stages.cut`. A cut costs a call, and may separate nodes that would fuse.
    stage_payoff: int = 0


def remove_markers(graph: Graph) -> None:
    """Remove the nodes that only guide differentiation, and whatever only they needed."""
    op = Builder(graph)
    for node in graph:
        if node.domain == DOMAIN and node.op_type in _MARKERS:
            rewrite(op, node, lambda op, node: node.inputs[0])
    for node in [node for node in graph if produced_by(node.outputs[0], "FromSaved")]:
        value, record = inputs(node)
        rewrite(op, node, lambda op, node: node.inputs[1])
        if value is not record and not value.is_graph_output():
            value.replace_all_uses_with(record)
    walk.prune(graph)


def choose_saved(
    graph: Graph,
    outputs: Sequence[Value],
    gradients: Sequence[Value],
    prices: Costs,
    editable: Container[Value],
    *,
    recompute: bool = False,
) -> list[Value]:
    """The values, other than graph inputs, that must pass from forward to backward.

    The user may edit an `editable` input between the two, so backward can read only a copy of it.
    """
    forward, free = walk.ancestors(outputs), free_values(graph)
    views = _views(graph, outputs) if prices.free_views else set()
    read = _frontier(gradients, forward, free, views)
    saved = {value for value in read if value.producer()}
    must_save = {*outputs, *_frontier(_compared(graph), forward, free, views)}
    limit = prices.with_recompute if recompute else prices.default
    cheap_inputs = (
        x for x in graph.inputs if x not in editable or estimated_bytes(x) < _WORTH_COPYING
    )
    costs = dict.fromkeys([*free, *(read - saved), *(cheap_inputs if recompute else ())], _NOTHING)
    for node in filter(forward.__contains__, graph):
        cost = _cost(node, costs, recompute)
        for value in node.outputs:
            cheap = value in saved and value not in must_save and all(map(operator.le, cost, limit))
            if cheap and estimated_bytes(value) >= _WORTH_DROPPING:
                saved.remove(value)
            costs[value] = _NOTHING if value in saved or value in free else cost
    return [value for node in graph for value in node.outputs if value in saved]


def _frontier(
    values: Sequence[Value], forward: set[Node], free: set[Value], views: set[Node]
) -> set[Value]:
    """The graph inputs and forward values that computing `values` reads."""
    frontier: set[Value] = set()
    seen: set[Value] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        node = value.producer()
        if node is None:
            keep = True
        elif node in forward:
            keep = value not in free and node not in views and not _is_trivial(node, free)
        else:  # A shape is far smaller than the tensor that it is read from.
            keep = node.op_type in ("Shape", "Size") and inputs(node)[0].producer() in forward
        if keep:
            frontier.add(value)
        elif node is not None:
            pending += walk.operands(node)
    return frontier


def _views(graph: Graph, outputs: Sequence[Value]) -> set[Node]:
    """The Transposes, and the Splits that feed attention, of tensors that the user cannot edit."""
    exposed = {
        look_through(y, "Identity", *RESHAPES, "Transpose") for y in (*graph.inputs, *outputs)
    }
    attended = (x for node in graph if node.op_type == "Attend" for x in inputs(node, 3))
    fused = [x for node in graph if node.op_type == "FusedAttend" for x in inputs(node)[1:4]]
    splits = (produced_by(look_through(x, *RESHAPES), "Split") for x in (*attended, *fused))
    # A library call needs these transposes in memory anyway.
    transposes = {n for n in graph if n.op_type == "Transpose"} - {
        look_through(x, *RESHAPES).producer() for x in fused
    }
    views = [*filter(None, splits), *transposes]
    return {n for n in views if look_through(inputs(n)[0], *RESHAPES, "Transpose") not in exposed}


def _compared(graph: Graph) -> list[Value]:
    """The floats that are tested for equality. Recomputed, they might round differently."""

    def compares(node: Node) -> bool:
        if node.op_type == "Equal":
            return all(is_float(x) and constant(x) is None for x in inputs(node))
        return any(compares(inner) for body in walk.subgraphs(node) for inner in body)

    return [value for node in filter(compares, graph) for value in walk.operands(node)]


def _cost(node: Node, costs: dict[Value, Cost], recompute: bool) -> Cost:
    """The cost of the most expensive path to the node from the values that backward has anyway."""
    kind, operands = node.op_type, walk.operands(node)
    if kind in _NORMS:  # The bias is a weight like the scale, which backward reads anyway.
        operands = operands[:2] if all(x.producer() is None for x in operands[2:]) else operands
    if kind == "Rescale" and all(x.producer() is None for x in operands[3:]):
        # It fuses with its consumer, and its bias is a weight.
        return max(costs.get(x, _NEVER) for x in operands[:3])
    before = [costs.get(x, _NEVER) for x in operands]
    products, passes = (max(column) for column in zip(_NOTHING, *before, strict=True))
    known = node.domain in ("", DOMAIN) and kind not in RANDOM and not kind.endswith("Steps")
    if kind in RESHAPES:
        return Cost(products, passes)
    if not known or walk.subgraphs(node) or not (recompute or kind in _ONE_PASS):
        return _NEVER
    # Attention's products have no weights, and are small beside the linear layers'.
    batched = kind == "MatMul" and all(len(x.shape or ()) > 2 for x in operands)
    return Cost(products + (kind in _PRODUCTS and not batched), passes + 1)


def estimated_bytes(value: Value) -> int:
    """The size of a tensor in bytes, with a guess for each symbolic dimension."""
    if value.shape is None or value.dtype is None or not is_tensor(value):
        return 0
    return math.prod(map(estimated_size, value.shape)) * value.dtype.bitwidth // 8


@functools.lru_cache(1024)
def estimated_size(dim: Dim) -> int:
    """The length of a dimension, with a typical value for each symbol in it."""
    if isinstance(dim, int):
        return dim
    formula = expression(dim)
    guess = formula.subs(dict.fromkeys(formula.free_symbols, _TYPICAL_SIZE))
    return max(int(guess), 1) if guess.is_finite else _TYPICAL_SIZE


def free_values(graph: Graph) -> set[Value]:
    """The values that follow from constants and sizes alone, which never need saving."""
    free = {value for value in graph.inputs if symbolic_value(value)}
    for node in graph:
        if all(value in free for value in walk.operands(node)):
            free.update(node.outputs)
    return free


def _is_trivial(node: Node, free: set[Value]) -> bool:
    """Whether backward should always repeat the node, and save its operands in its place."""
    # A reshape shares its input's memory, unless it is a graph output.
    if node.op_type in RESHAPES:
        return True
    if node.op_type == "Cast" and inputs(node)[0].dtype in HALF:
        return True
    drawn = (
        x in free or not x.producer() or produced_by(x, "RandomBits") for x in walk.operands(node)
    )
    return all(drawn) and node.op_type in (*_COMPARISONS, "RandomBits")
