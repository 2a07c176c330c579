"""Python's `+ - * /` on values, so that a template reads as its formula.

onnx_ir sends these operators to one handler for the whole process. Ours is installed only while
some thread is inside `building`, and it passes other threads' arithmetic to the handler that it
replaced. So other users of onnx_ir see no change.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import onnx_ir as ir

from ortgrad.graph.builder import Builder

F = TypeVar("F", bound=Callable[..., Any])

_builder: ContextVar[Builder | None] = ContextVar("builder", default=None)


class _Handler:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks = 0  # The `building` blocks that are open, in all threads.
        self._previous: Any = None

    def install(self) -> None:
        with self._lock:
            self._blocks += 1
            if (previous := ir.set_value_magic_handler(self)) is not self:
                self._previous = previous

    def uninstall(self) -> None:
        with self._lock:
            self._blocks -= 1
            if self._blocks:
                return
            current = ir.set_value_magic_handler(self._previous)
            if current is not self:  # Another thread has installed its own handler since.
                ir.set_value_magic_handler(current)

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        """Return the function that onnx_ir calls for Add, Sub, Mul, Div or Neg."""
        if (op := _builder.get()) is not None:
            return lambda *operands: op.scope_of(operands).emit(op_type, *operands)
        if self._previous is None:  # This is the error that onnx_ir itself raises.
            raise ValueError(
                "No magic handler is set. Please use 'onnx_ir.set_value_magic_handler' "
                "to set a handler."
            )
        return getattr(self._previous, op_type)


_handler = _Handler()


@contextlib.contextmanager
def building(op: Builder) -> Iterator[None]:
    """In this block, arithmetic on values emits nodes with `op`.

    Templates, operator bodies, rewrite rules, translations and loop bodies are called inside one.
    """
    token = _builder.set(op)
    _handler.install()
    try:
        yield
    finally:
        _handler.uninstall()
        _builder.reset(token)


def formula(function: F) -> F:
    """Decorate a function so that its arithmetic emits nodes with its first argument."""

    @functools.wraps(function)
    def call(op: Builder, *args: Any, **kwargs: Any) -> Any:
        with building(op):
            return function(op, *args, **kwargs)

    return cast(F, call)
