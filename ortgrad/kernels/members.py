"""The steps that kernels are made of. Each computes values that may have to reach memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from onnx_ir import Node, Value

from ortgrad.kernels import expressions
from ortgrad.kernels.definitions import Reader
from ortgrad.kernels.expressions import Expression, Load
from ortgrad.kernels.indexing import Index
from ortgrad.kernels.kernel import Kernel
from ortgrad.kernels.polynomial import Size
from ortgrad.kernels.reducers import Reducer
from ortgrad.kernels.sizes import Sizes


class Operands(Reader, Protocol):
    def operand(self, value: Value, shape: Sequence[Size], whole: Sequence[int]) -> Expression:
        """The value, repeated to `shape`, with no cut inside the axes in `whole`."""

    def in_memory(self, value: Value) -> Value:
        """A tensor that will be stored, and has the value's elements in their order."""


class Schedule:
    """A kernel that is written for one operator."""

    name: str
    # The inputs that it reads many times over, so that only views may be folded into it.
    rereads: ClassVar[Sequence[int]] = ()
    operands: list[Expression]

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        raise NotImplementedError

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        raise NotImplementedError

    def can_end_with(self, members: Sequence[Member]) -> bool:
        """Whether it can be one kernel with the others, which it is among."""
        return False

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        """`members` starts with its own. Only the values in `needed` must reach memory."""
        raise NotImplementedError


@dataclass(eq=False)
class Member:
    """A formula over `total` points, a reduction of one, or an operator with a schedule."""

    node: Node
    outputs: Sequence[Value]
    total: Size
    store: Index  # Where each point's result goes.
    operands: Sequence[Expression]
    reducer: Reducer | None = None
    schedule: Schedule | None = None
    taken: Sequence[Node] = field(default=())  # All the nodes whose work it does.

    @functools.cached_property
    def leaves(self) -> list[Any]:
        return expressions.leaves(self.operands)

    @functools.cached_property
    def loads(self) -> list[Load]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Load)]

    @functools.cached_property
    def cuts(self) -> set[Size]:
        """Those of its domain. A schedule's operands have domains of their own."""
        own = () if self.schedule else self.leaves
        return self.store.cuts().union(*(leaf.index.cuts() for leaf in own))
