"""Cutting a backward graph into stages, so that saved values and gradients are freed along the way.

ONNX Runtime holds a run's inputs until the run ends. In a single run, every saved value and every
gradient would be alive at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from onnx_ir import Graph, Node, Value

from ortgrad.graph import walk
from ortgrad.graph.partial_shapes import is_tensor
from ortgrad.graph.values import is_float
from ortgrad.passes.simplify import RESHAPES
from ortgrad.passes.split import estimated_bytes, free_values

MAX_STAGES = 8
_UNCUTTABLE = 2**62  # The weight of a value that must not cross from one stage to the next.
MIN_STAGE_BYTES = 2**23  # A stage must free this much to be worth a call.
MIN_GRADIENT_BYTES = 2**25  # Smaller gradients, in total, go to autograd all at once.


class Stage(NamedTuple):
    """A part of a backward graph, and the numbers of the values that it takes as inputs.

    The whole graph's inputs are numbered first, and then each stage's outputs in turn.
    """

    graph: Graph
    reads: list[int]


def schedule(graph: Graph, cotangents: Sequence[Value]) -> None:
    """Move each node that does not depend on a cotangent to just before its first use."""
    live, order = set(cotangents), dict[Node, None]()
    position = {node: i for i, node in enumerate(graph)}
    done: set[Value] = set()
    for node in graph:
        operands = walk.operands(node)
        if not live.isdisjoint(operands):
            live.update(node.outputs)
        elif not any(value.is_graph_output() for value in node.outputs):
            continue
        for moved in [*sorted(walk.ancestors(operands, done), key=position.__getitem__), node]:
            order[moved] = None
            done.update(moved.outputs)
    graph.remove(list(order))
    graph.extend(order)


def cut(graph: Graph, saved: Sequence[Value], payoff: int = 0) -> tuple[list[Stage], list[int]]:
    """The stages, and the value number of each graph output. `saved` are some of the inputs.

    A stage must free at least `payoff` times the bytes that it passes to the next.
    """
    free = free_values(graph)
    nodes = [node for node in graph if not free.issuperset(node.outputs)]
    produced_at = {value: i for i, node in enumerate(nodes) for value in node.outputs}
    last_use = {value: i for i, node in enumerate(nodes) for value in walk.operands(node)}
    freed_at = {x: last_use[x] for x in saved if x in last_use}
    if sum(map(estimated_bytes, graph.outputs)) >= MIN_GRADIENT_BYTES:
        freed_at |= {y: produced_at[y] for y in graph.outputs if y in produced_at}
    ends = _ends(len(nodes), produced_at, last_use, freed_at, payoff)
    numbers = {value: i for i, value in enumerate(graph.inputs)}
    if len(ends) == 1:
        count = len(numbers)
        return [Stage(graph, list(range(count)))], list(range(count, count + len(graph.outputs)))
    stages = []
    for start, end in itertools.pairwise([0, *ends]):
        produced = (value for node in nodes[start:end] for value in node.outputs)
        outputs = [y for y in produced if y.is_graph_output() or last_use.get(y, 0) >= end]
        outputs += [y for y in graph.outputs if y in free] * (end == len(nodes))
        needed = walk.ancestors(outputs, stop=numbers)
        read = {x for node in needed for x in walk.operands(node)}
        stage_inputs = [x for x in numbers if x in read or (x.is_graph_input() and x in free)]
        stages.append(
            Stage(walk.extract(graph, stage_inputs, outputs), [numbers[x] for x in stage_inputs])
        )
        numbers.update(zip(outputs, itertools.count(len(numbers))))
    return stages, [numbers[y] for y in graph.outputs]


def _ends(
    count: int,
    produced_at: dict[Value, int],
    last_use: dict[Value, int],
    freed_at: dict[Value, int],
    payoff: int,
) -> list[int]:
    """Where each stage ends: near an equal share of the bytes freed, where the fewest are live."""
    freed, crossing = [0] * (count + 1), [0] * (count + 1)
    for value, position in freed_at.items():
        freed[position + 1] += estimated_bytes(value)
    for value, start in produced_at.items():
        if value in last_use:
            # Never cut across other values: they may be sequences, or sizes that belong on the
            # host.
            plain = is_float(value) and is_tensor(value) and value.shape is not None
            weight = estimated_bytes(value) + _cut_cost(value) if plain else _UNCUTTABLE
            crossing[start + 1] += weight
            crossing[last_use[value] + 1] -= weight
    freed, crossing = (list(itertools.accumulate(column)) for column in (freed, crossing))
    stages = min(MAX_STAGES, freed[-1] // MIN_STAGE_BYTES)
    best: dict[int, int] = {}
    for i in range(1, count):
        share = round(freed[i] * stages / max(freed[-1], 1))
        if 0 < share < stages and crossing[i] < crossing[best.get(share, i)] + (share not in best):
            best[share] = i
    ends = [0]
    for i in best.values():
        if crossing[i] < _UNCUTTABLE and freed[i] - freed[ends[-1]] >= payoff * crossing[i]:
            ends.append(i)
    return [*ends[1:], count]


def _cut_cost(value: Value) -> int:
    """The extra bytes that a cut here moves, since a reshape or a Transpose must then be copied."""
    node = value.producer()
    return estimated_bytes(value) * bool(node and node.op_type in (*RESHAPES, "Transpose"))
