"""The members of a fusion group, and the base class for schedules."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from onnx_ir import Node, Value

from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.reducers import Reducer
from ortgrad.kernels.fuser.element_rules import Reader
from ortgrad.kernels.symbolic import expressions
from ortgrad.kernels.symbolic.expressions import Expression, Load
from ortgrad.kernels.symbolic.indexing import Index
from ortgrad.kernels.symbolic.polynomial import Size
from ortgrad.kernels.symbolic.sizes import Sizes


class Operands(Reader, Protocol):
    """Gives a schedule the expressions for its operands."""

    def operand(self, value: Value, shape: Sequence[Size], uncut: Sequence[int]) -> Expression:
        """Return the expression for the value broadcast to `shape`.

        No cut falls inside an axis listed in `uncut`, so a vector can run along that axis.
        """

    def in_memory(self, value: Value) -> Value:
        """Force the value into memory, and return the tensor that has its elements in order."""


class Schedule:
    """A hand-designed loop nest for one operator, which becomes a kernel."""

    name: str  # The kernel's kind, as the report shows it.
    # The positions of the inputs that are read many times. Only views are inlined into those.
    rereads: ClassVar[Sequence[int]] = ()
    operands: list[Expression]  # `__init__` lists here every expression that the kernel reads.

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        """Return whether the schedule supports this node's types and shapes."""
        raise NotImplementedError

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        raise NotImplementedError

    def can_fuse(self, members: Sequence[Member]) -> bool:
        """Return whether `members`, which include this schedule's own, can be one kernel."""
        return False

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        """Emit the kernel for `members`, which start with this schedule's own member.

        Only the values in `needed` have to be stored.
        """
        raise NotImplementedError


@dataclass(eq=False)
class Member:
    """The unit of fusion: one node's result, with the cheap producers of its inputs inlined.

    It is an element-wise formula over `total` points, a reduction of such a formula, or an operator
    with a schedule. Its outputs reach memory only if something outside its kernel reads them.
    """

    node: Node
    outputs: Sequence[Value]
    total: Size
    store: Index  # The output element that each point is written or reduced to.
    operands: Sequence[Expression]
    reducer: Reducer | None = None
    schedule: Schedule | None = None
    # The node itself and all the nodes that were inlined into it.
    fused_nodes: Sequence[Node] = field(default=())

    @functools.cached_property
    def leaves(self) -> list[Any]:
        return expressions.leaves(self.operands)

    @functools.cached_property
    def loads(self) -> list[Load]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Load)]

    @functools.cached_property
    def cuts(self) -> set[Size]:
        """The cuts of the member's domain. A schedule's operands have separate domains."""
        leaves = () if self.schedule else self.leaves
        return self.store.cuts().union(*(leaf.index.cuts() for leaf in leaves))
