"""Measuring how a call's arithmetic is divided between ONNX Runtime and PyTorch."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ortgrad import torch_internals as internals
from ortgrad.capture.work import work_of


@dataclass
class Work:
    """The arithmetic of one forward pass. Its backward pass is divided in the same way."""

    runtime: int = 0
    pytorch: int = 0
    counting: bool = False  # Whether `counting_pytorch` is active.


current = contextvars.ContextVar[Work | None]("work", default=None)


def share(calls: Iterable[Work]) -> float | None:
    """ONNX Runtime's share of these calls' arithmetic, or None if they did none."""
    runtime, total = 0, 0
    for work in calls:
        runtime, total = runtime + work.runtime, total + work.runtime + work.pytorch
    return max(runtime, 0) / total if total else None


def discard() -> None:
    """Leave the call in progress out of the report."""
    if work := current.get():
        work.runtime = work.pytorch = 0


def percent(part: float) -> str:
    """A share as a percentage, which is never rounded to 0% or 100%."""
    if part in (0, 1):
        return f"{part:.0%}"
    return (
        "over 99%" if part > 0.99 else "under 1%" if part < 0.01 else f"{math.floor(100 * part)}%"
    )


@contextlib.contextmanager
def counting_pytorch() -> Iterator[None]:
    """Add PyTorch's operators to the measurement in progress. This slows each of them down."""
    work = current.get()
    if work is None or work.counting:
        yield
        return
    work.counting = True
    try:
        with _Counter():
            yield
    finally:
        work.counting = False


class _Counter(internals.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, Dynamo would compile nothing while the mode is active."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = internals.call_from_mode(func, args, kwargs)
        if work := current.get():
            work.pytorch += work_of(func, args, result)
        return result
