"""Cutting a backward graph into stages, so that saved values and gradients can go on the way.

ONNX Runtime holds a run's inputs until it ends. In one run, every saved value and every gradient
would be alive at once.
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

MOST_STAGES = 8
LEAST_BYTES = 2**23  # What a stage must free, to be worth a call.
LEAST_GRADIENT_BYTES = 2**25  # Fewer are handed to autograd all at once.


class Stage(NamedTuple):
    """Values are numbered: the whole graph's inputs, then each stage's outputs in turn."""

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
        for due in [*sorted(walk.ancestors(operands, done), key=position.__getitem__), node]:
            order[due] = None
            done.update(due.outputs)
    graph.remove(list(order))
    graph.extend(order)


def cut(graph: Graph, saved: Sequence[Value], payoff: int = 0) -> tuple[list[Stage], list[int]]:
    """The stages, and the number of each of the graph's outputs. `saved` are among its inputs.

    A stage must free `payoff` times the bytes that it hands to the next.
    """
    free = free_values(graph)
    nodes = [node for node in graph if not free.issuperset(node.outputs)]
    born = {value: i for i, node in enumerate(nodes) for value in node.outputs}
    last = {value: i for i, node in enumerate(nodes) for value in walk.operands(node)}
    gone = {x: last[x] for x in saved if x in last}
    if sum(map(estimated_bytes, graph.outputs)) >= LEAST_GRADIENT_BYTES:
        gone |= {y: born[y] for y in graph.outputs if y in born}
    ends = _ends(len(nodes), born, last, gone, payoff)
    numbers = {value: i for i, value in enumerate(graph.inputs)}
    if len(ends) == 1:
        count = len(numbers)
        return [Stage(graph, list(range(count)))], list(range(count, count + len(graph.outputs)))
    stages = []
    for start, end in itertools.pairwise([0, *ends]):
        made = (value for node in nodes[start:end] for value in node.outputs)
        outputs = [y for y in made if y.is_graph_output() or last.get(y, 0) >= end]
        outputs += [y for y in graph.outputs if y in free] * (end == len(nodes))
        needed = walk.ancestors(outputs, stop=numbers)
        read = {x for node in needed for x in walk.operands(node)}
        given = [x for x in numbers if x in read or (x.is_graph_input() and x in free)]
        stages.append(Stage(walk.extract(graph, given, outputs), [numbers[x] for x in given]))
        numbers.update(zip(outputs, itertools.count(len(numbers))))
    return stages, [numbers[y] for y in graph.outputs]


def _ends(
    count: int, born: dict[Value, int], last: dict[Value, int], gone: dict[Value, int], payoff: int
) -> list[int]:
    """Where each stage ends: at the narrowest place near each share of the bytes that can go."""
    freed, crossing = [0] * (count + 1), [0] * (count + 1)
    for value, position in gone.items():
        freed[position + 1] += estimated_bytes(value)
    for value, start in born.items():
        if value in last:
            # Anything else may be a sequence, or sizes that belong on the host.
            plain = is_float(value) and is_tensor(value) and value.shape is not None
            weight = estimated_bytes(value) + _cut_cost(value) if plain else 2**62
            crossing[start + 1] += weight
            crossing[last[value] + 1] -= weight
    freed, crossing = (list(itertools.accumulate(column)) for column in (freed, crossing))
    stages = min(MOST_STAGES, freed[-1] // LEAST_BYTES)
    best: dict[int, int] = {}
    for i in range(1, count):
        share = round(freed[i] * stages / max(freed[-1], 1))
        if 0 < share < stages and crossing[i] < crossing[best.get(share, i)] + (share not in best):
            best[share] = i
    ends = [0]
    for i in best.values():
        if crossing[i] < 2**62 and freed[i] - freed[ends[-1]] >= payoff * crossing[i]:
            ends.append(i)
    return [*ends[1:], count]


def _cut_cost(value: Value) -> int:
    """A view must be copied to be an output, and a Transpose could have joined a product."""
    node = value.producer()
    return estimated_bytes(value) * bool(node and node.op_type in (*RESHAPES, "Transpose"))
