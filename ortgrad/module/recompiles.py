"""Code that would be compiled again and again, and is left to Python instead.

Dynamo unrolls a loop over a size, once for each length. And between the breaks of a model such as a
detector lie many small functions that handle boxes and lists, each with ever new signatures.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx, nn

from ortgrad import dynamo_internals as dynamo
from ortgrad.capture import nodes as kinds
from ortgrad.capture.work import is_heavy

_MOST_LENGTHS = 4


class Recompiles:
    """What one model has had compiled so far."""

    def __init__(self) -> None:
        self.graphs = Counter[Any]()  # By the function's code.
        # The values to which each instruction has fixed a size that varies.
        self.lengths = defaultdict[Any, set[Any]](set)
        self.fixings = 0

    @contextlib.contextmanager
    def bounded(self) -> Iterator[None]:
        """While capturing, leave to Python what has been compiled too often."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current = contextvars.ContextVar[Recompiles | None]("recompiles", default=None)


def step(stock: Callable[[Any], Any], tx: Any) -> Any:
    """Trace one instruction."""
    seen, place = _current.get(), (tx.f_code, tx.instruction_pointer)
    if seen is None:
        return stock(tx)
    if len(seen.lengths.get(place, ())) >= _MOST_LENGTHS:
        dynamo.break_graph("a loop that would be compiled again for each length")
    known, fixings = dynamo.fixed_sizes(tx), seen.fixings
    result = stock(tx)
    # A call is not to blame for what an instruction of its callee has fixed.
    if seen.fixings == fixings and (new := dynamo.fixed_sizes(tx)[len(known) :]):
        seen.fixings += 1
        if dynamo.has_loop(tx):
            seen.lengths[place].add(new)
    return result


def is_not_worth_it(module: fx.GraphModule) -> bool:
    """Whether a graph between breaks is light work, and its function has been compiled before."""
    seen, nodes = _current.get(), module.graph.nodes
    if seen is None:
        return False
    weighted = any(isinstance(kinds.example(node), nn.Parameter) for node in nodes)
    if weighted or any(is_heavy(kinds.name_of(node)) for node in nodes):
        return False
    code = dynamo.frame_in_progress().f_code
    seen.graphs[code] += 1
    # What is differentiated is worth a second graph, in which its sizes vary.
    return seen.graphs[code] > 1 + any(map(kinds.requires_grad, nodes))
