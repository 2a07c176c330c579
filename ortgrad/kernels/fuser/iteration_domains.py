"""The iteration domain that the element-wise and reduction members of one kernel share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from ortgrad.kernels.fuser.group_members import Member
from ortgrad.kernels.symbolic.indexing import Axis, identity, loops
from ortgrad.kernels.symbolic.polynomial import product


class Domain:
    """The axes of a kernel's loop nest, each of which is either kept or reduced.

    A *row* is one combination of coordinates on the kept axes. The members in `full` have a value
    at every point, and those in `by_row` have one value per row.
    """

    def __init__(self, members: Sequence[Member], lead: Member, axes: list[Axis]) -> None:
        self.members, self.total, self.store, self.axes = members, lead.total, lead.store, axes
        self.reductions = [member for member in members if member.reducer]
        self.reduced = [a for a in axes if self.store.step(a) == 0 and a.extent != 1]
        self.kept = [axis for axis in axes if axis not in self.reduced]
        self.rows = product(axis.extent for axis in self.kept)
        self.full = [m for m in members if m.total == self.total and not m.reducer]
        self.by_row = [member for member in members if member.total != self.total]
        # How many successive reductions each member has to wait for.
        self.levels: dict[Member, int] = {}

    @classmethod
    def of(cls, members: Sequence[Member]) -> Self | None:
        """Return the members' common domain, or None if they cannot share one loop nest."""
        lead = next((m for m in members if m.reducer), members[0])
        full = [member for member in members if member.total == lead.total]
        axes = loops(set().union(*(member.cuts for member in full)), lead.total)
        if axes is None:
            return None
        domain = cls(members, lead, axes)
        return domain if domain._is_consistent() else None

    def _is_consistent(self) -> bool:
        """Return whether each consumer reads its producer at the point or row being computed."""
        producers = {y: member for member in self.members for y in member.outputs}
        for member in self.members:
            is_full = member.total == self.total
            if member.reducer and not (is_full and member.store == self.store):
                return False
            if not is_full and (member.total != self.rows or member.cuts - {1, self.rows}):
                return False
            self.levels[member] = 0
            for load in (load for load in member.loads if load.tensor in producers):
                producer = producers[load.tensor]
                by_row = bool(producer.reducer) or producer.total != self.total
                expected = (
                    (self.store if is_full else identity(self.rows)) if by_row else producer.store
                )
                if load.index != expected or load.guard or not (is_full or by_row):
                    return False
                if producer.schedule and load.tensor is not producer.outputs[0]:
                    return False
                level = self.levels[producer] + bool(producer.reducer)
                self.levels[member] = max(self.levels[member], level)
        return True
