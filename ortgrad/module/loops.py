"""Loops over a size that varies. Dynamo unrolls them, and so compiles once for each length."""

from __future__ import annotations

import contextlib
import contextvars
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from ortgrad import dynamo_internals as dynamo

_MOST_LENGTHS = 4


class Loops:
    """The values to which each instruction of one model has fixed a size that varies."""

    def __init__(self) -> None:
        self._lengths = defaultdict[Any, set[Any]](set)
        self._fixings = 0

    @contextlib.contextmanager
    def bounded(self) -> Iterator[None]:
        """While capturing, leave a function to Python once its loop has had too many lengths."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def step(self, stock: Callable[[Any], Any], tx: Any) -> Any:
        place = tx.f_code, tx.instruction_pointer
        if len(self._lengths.get(place, ())) >= _MOST_LENGTHS:
            dynamo.break_graph("a loop that would be compiled again for each length")
        known, fixings = dynamo.fixed_sizes(tx), self._fixings
        result = stock(tx)
        # A call is not to blame for what an instruction of its callee has fixed.
        if self._fixings == fixings and (new := dynamo.fixed_sizes(tx)[len(known) :]):
            self._fixings += 1
            if dynamo.has_loop(tx):
                self._lengths[place].add(new)
        return result


_current = contextvars.ContextVar[Loops | None]("loops", default=None)


def step(stock: Callable[[Any], Any], tx: Any) -> Any:
    """Trace one instruction."""
    loops = _current.get()
    return loops.step(stock, tx) if loops else stock(tx)
