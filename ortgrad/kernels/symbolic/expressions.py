"""Expression trees, which describe what a kernel computes at one point of its domain."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from onnx_ir import Value

from ortgrad.kernels.symbolic.indexing import Index
from ortgrad.kernels.symbolic.polynomial import Size


@dataclass(eq=False)
class Load:
    """Loads an element of a tensor in memory. Where `guard` is false, nothing is read."""

    tensor: Value
    index: Index
    guard: Expression | None = None


@dataclass(eq=False)
class Position:
    """The integer value of an index."""

    index: Index


@dataclass(eq=False)
class Constant:
    number: Any
    kind: str


@dataclass(eq=False)
class Check:
    """Evaluates to `result`, and fails the run if `condition` holds at any point."""

    condition: Expression
    result: Expression


@dataclass(eq=False)
class RandomDraw:
    """Dropout's random integer for an element. See `ops.dropout`."""

    key: Value
    index: Index
    guard: Expression | None
    kind: str


class Apply:
    """Applies a formula in the kernel language to the operands' values."""

    def __init__(self, formula: Callable[..., Any], *operands: Expression) -> None:
        self.formula, self.operands = formula, operands


Expression = Load | Position | Constant | Check | RandomDraw | Apply


def leaves(roots: Iterable[Expression]) -> list[Load | Position | RandomDraw]:
    """Return all the loads, positions and random draws under the roots."""
    seen: dict[Expression, None] = {}
    pending: list[Expression | None] = list(roots)
    while pending:
        x = pending.pop()
        if x is None or x in seen:
            continue
        seen[x] = None
        if isinstance(x, Apply):
            pending += x.operands
        elif isinstance(x, Check):
            pending += x.condition, x.result
        elif not isinstance(x, Constant):
            pending += [getattr(x, "guard", None), *(pick for pick, _, _ in x.index.picks)]
    return [x for x in seen if isinstance(x, Load | Position | RandomDraw)]


def cuts(roots: Iterable[Expression]) -> set[Size]:
    """Return the cuts of all the indices under the roots. See `Index.cuts`."""
    return {cut for leaf in leaves(roots) for cut in leaf.index.cuts()}
