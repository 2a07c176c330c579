"""Gathering members into kernels, so that what one makes for another stays out of memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnx_ir import Graph, Node, Value

from ortgrad.graph import walk
from ortgrad.kernels.domains import Domain
from ortgrad.kernels.inlining import Inliner
from ortgrad.kernels.members import Member

# Past these, a kernel runs out of registers and takes long to compile.
_MOST_NODES, _MOST_TENSORS = 96, 24
_NEARBY = 12  # Members that only share an input join if they are at most this far apart.
_RECENT, _MOST_ARGUMENTS = 2, 48  # The launches that a group may join, and the tensors in one.


class Group:
    """A kernel to be, or a stock node, which has no members."""

    def __init__(self, number: int, members: list[Member]) -> None:
        self.number, self.members = number, members
        self.before: set[Group] = set()
        self.after: set[Group] = set()
        self.own, self.upstream = 1 << number, 0  # Sets of groups' first numbers, as bits.


def group(graph: Graph, inliner: Inliner, domain: type[Domain]) -> list[Group]:
    """Each member joins those that it reads, then those that read what it does, where it can."""
    members = inliner.members()
    order = {member: i for i, member in enumerate(members)}
    by_node: dict[Node, list[Member]] = {}
    for member in members:
        by_node.setdefault(member.node, []).append(member)
    homes: dict[Value, Group] = {}
    readers: dict[Value, Member] = {}
    count = 0

    def add(members: list[Member], reads: Iterable[Value], makes: Iterable[Value]) -> Group:
        nonlocal count
        new, count = Group(count, members), count + 1
        for earlier in {homes[x] for x in reads if x in homes}:
            new.before.add(earlier)
            earlier.after.add(new)
            new.upstream |= earlier.own | earlier.upstream
        homes.update(dict.fromkeys(makes, new))
        return new

    for node in graph:
        if node not in inliner.nodes:
            add([], map(inliner.base, walk.operands(node)), node.outputs)
        for member in by_node.get(node, ()):
            reads = list(dict.fromkeys(load.tensor for load in member.loads))
            sized = (x for n in member.taken for x in (*n.inputs, *n.outputs) if x is not None)
            home = add([member], [*reads, *inliner.sizes.holders(sized)], member.outputs)
            large = [x for x in reads if inliner.sizes.count(x) == member.total]
            near = [readers[x] for x in large if x in readers]
            near = [other for other in near if order[member] - order[other] <= _NEARBY]
            made = sorted((x for x in reads if x in homes), key=lambda x: -homes[x].number)
            for value in (*made, *(other.outputs[0] for other in near)):
                other = homes[value]
                if other is not home and other.members and not _has_detour(home, other):
                    joined = sorted(other.members + home.members, key=order.__getitem__)
                    if _fits(joined, domain):
                        _merge(home, other, joined)
                        homes.update((y, home) for m in joined for y in m.outputs)
            readers.update(dict.fromkeys(reads, member))
    return [home for home in dict.fromkeys(homes.values()) if home.members]


def side_by_side(groups: Sequence[Group]) -> list[list[list[Member]]]:
    """Gather groups that do not wait for each other, so that a GPU runs them in one launch.

    Only near neighbours join, since each must keep its tensors for as long as the other does.
    """
    parts: dict[Group, list[list[Member]]] = {}
    recent: list[Group] = []
    for home in sorted(groups, key=lambda home: home.number):
        parts[home] = [home.members]
        if any(member.schedule for member in home.members):
            continue
        for other in recent[-_RECENT:]:
            apart = not (home.upstream & other.own or other.upstream & home.own)
            if apart and len(_tensors(joined := other.members + home.members)) <= _MOST_ARGUMENTS:
                parts[home] = parts.pop(other) + parts[home]
                recent.remove(other)
                _merge(home, other, joined)
                break
        recent.append(home)
    return list(parts.values())


def _has_detour(a: Group, b: Group) -> bool:
    """Whether a third group must run between the two."""
    return any(
        middle is not first and middle.upstream & first.own
        for first, last in ((a, b), (b, a))
        for middle in last.before
    )


def _merge(home: Group, other: Group, members: list[Member]) -> None:
    home.members, home.own = members, home.own | other.own
    home.upstream = (home.upstream | other.upstream) & ~home.own
    for earlier in other.before:
        earlier.after = earlier.after - {other} | {home}
    for later in other.after:
        later.before = later.before - {other} | {home}
    home.before = (home.before | other.before) - {home, other}
    home.after = (home.after | other.after) - {home, other}
    bits, pending = home.own | home.upstream, list(home.after)
    while pending:
        later = pending.pop()
        if bits & ~later.upstream:
            later.upstream |= bits
            pending += later.after


def _tensors(members: Sequence[Member]) -> set[Value]:
    return {x for m in members for x in (*m.outputs, *(load.tensor for load in m.loads))}


def _fits(members: Sequence[Member], domain: type[Domain]) -> bool:
    made = {y for member in members for y in member.outputs}
    if sum(len(m.taken) for m in members) > _MOST_NODES or len(_tensors(members)) > _MOST_TENSORS:
        return False
    scheduled = [member for member in members if member.schedule]
    if not scheduled:
        return domain.of(members) is not None
    first, *others = scheduled
    if others or any(load.tensor in made for load in first.loads):
        return False
    return first.schedule is not None and first.schedule.can_end_with(members)
