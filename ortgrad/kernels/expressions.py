"""What a kernel computes at one point of its domain, as a tree of formulas over loads."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from onnx_ir import Value

from ortgrad.kernels.indexing import Index
from ortgrad.kernels.polynomial import Size


@dataclass(eq=False)
class Load:
    """An element of a tensor in memory. Where `guard` is false, nothing is read."""

    tensor: Value
    index: Index
    guard: Expression | None = None


@dataclass(eq=False)
class Position:
    """An index, as a number."""

    index: Index


@dataclass(eq=False)
class Constant:
    number: Any
    kind: str


@dataclass(eq=False)
class Fault:
    """Fails the run where the condition holds, and otherwise is `result`."""

    condition: Expression
    result: Expression


@dataclass(eq=False)
class Draw:
    """Dropout's random integer for an element. See `ops.dropout`."""

    key: Value
    index: Index
    guard: Expression | None
    kind: str


class Apply:
    def __init__(self, formula: Callable[..., Any], *operands: Expression) -> None:
        self.formula, self.operands = formula, operands


Expression = Load | Position | Constant | Fault | Draw | Apply


def leaves(roots: Iterable[Expression]) -> list[Load | Position | Draw]:
    """Everything under the roots that has an index."""
    seen: dict[Expression, None] = {}
    pending: list[Expression | None] = list(roots)
    while pending:
        x = pending.pop()
        if x is None or x in seen:
            continue
        seen[x] = None
        if isinstance(x, Apply):
            pending += x.operands
        elif isinstance(x, Fault):
            pending += x.condition, x.result
        elif not isinstance(x, Constant):
            pending += [getattr(x, "guard", None), *(pick for pick, _, _ in x.index.picks)]
    return [x for x in seen if isinstance(x, Load | Position | Draw)]


def cuts(roots: Iterable[Expression]) -> set[Size]:
    return {cut for leaf in leaves(roots) for cut in leaf.index.cuts()}
