"""Detecting code that would be recompiled again and again, so that it runs as Python instead.

Dynamo unrolls a loop over a size once for each length. And between the graph breaks of a model such
as a detector are many small functions on boxes and lists, whose signatures keep changing.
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

_MAX_LENGTHS = 4


class Recompiles:
    """The compilation history of one model."""

    def __init__(self) -> None:
        self.graphs = Counter[Any]()  # The number of graphs for each code object.
        # The values to which each instruction has specialized a dynamic size.
        self.lengths = defaultdict[Any, set[Any]](set)
        self.specializations = 0

    @contextlib.contextmanager
    def bounded(self) -> Iterator[None]:
        """While capturing, leave to Python what has been compiled too often."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current = contextvars.ContextVar[Recompiles | None]("recompiles", default=None)


def step(original: Callable[[Any], Any], tx: Any) -> Any:
    """Trace one instruction, or break the graph if it has unrolled a loop at too many lengths."""
    history, instruction = _current.get(), (tx.f_code, tx.instruction_pointer)
    if history is None:
        return original(tx)
    if len(history.lengths.get(instruction, ())) >= _MAX_LENGTHS:
        dynamo.break_graph("a loop that would be compiled again for each length")
    known, specializations = dynamo.specialized_sizes(tx), history.specializations
    result = original(tx)
    # A call instruction is not charged for what its callee has specialized.
    if history.specializations == specializations and (
        new := dynamo.specialized_sizes(tx)[len(known) :]
    ):
        history.specializations += 1
        if dynamo.has_loop(tx):
            history.lengths[instruction].add(new)
    return result


def is_not_worth_compiling(module: fx.GraphModule) -> bool:
    """Whether a graph between breaks does little work, and its function was compiled before."""
    history, nodes = _current.get(), module.graph.nodes
    if history is None:
        return False
    weighted = any(isinstance(kinds.example(node), nn.Parameter) for node in nodes)
    if weighted or any(is_heavy(kinds.name_of(node)) for node in nodes):
        return False
    code = dynamo.frame_in_progress().f_code
    history.graphs[code] += 1
    # Code that is differentiated is worth a second graph, which has dynamic sizes.
    return history.graphs[code] > 1 + any(map(kinds.requires_grad, nodes))
