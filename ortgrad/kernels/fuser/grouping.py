"""Grouping members into kernels, so that values pass from producer to consumer in registers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnx_ir import Graph, Node, Value

from ortgrad.graph import walk
from ortgrad.kernels.fuser.group_members import Member
from ortgrad.kernels.fuser.inlining import Inliner
from ortgrad.kernels.fuser.iteration_domains import Domain

# Beyond these limits, a kernel runs out of registers and is slow to compile.
_MAX_NODES, _MAX_TENSORS = 96, 24
_MAX_DISTANCE = 12  # Members that only share an input are fused if at most this far apart.
# For `side_by_side`: how many recent launches a group may join, and the tensors in one launch.
_RECENT, _MAX_ARGUMENTS = 2, 48


class Group:
    """The members of a future kernel. An unfused node is a group without members."""

    def __init__(self, number: int, members: list[Member]) -> None:
        self.number, self.members = number, members
        self.producers: set[Group] = set()
        self.consumers: set[Group] = set()
        # Bit sets of group numbers: the groups merged into this one, and all that it depends on.
        self.bits, self.upstream = 1 << number, 0


def group(graph: Graph, inliner: Inliner, domain: type[Domain]) -> list[Group]:
    """Fuse each member with its producers where possible, then with members that share an input."""
    members = inliner.members()
    order = {member: i for i, member in enumerate(members)}
    by_node: dict[Node, list[Member]] = {}
    for member in members:
        by_node.setdefault(member.node, []).append(member)
    group_of: dict[Value, Group] = {}
    last_consumer: dict[Value, Member] = {}
    count = 0

    def add(members: list[Member], reads: Iterable[Value], outputs: Iterable[Value]) -> Group:
        nonlocal count
        new, count = Group(count, members), count + 1
        for earlier in {group_of[x] for x in reads if x in group_of}:
            new.producers.add(earlier)
            earlier.consumers.add(new)
            new.upstream |= earlier.bits | earlier.upstream
        group_of.update(dict.fromkeys(outputs, new))
        return new

    for node in graph:
        if node not in inliner.nodes:
            add([], map(inliner.base, walk.operands(node)), node.outputs)
        for member in by_node.get(node, ()):
            reads = list(dict.fromkeys(load.tensor for load in member.loads))
            sized = (
                x for n in member.fused_nodes for x in (*n.inputs, *n.outputs) if x is not None
            )
            current = add([member], [*reads, *inliner.sizes.holders(sized)], member.outputs)
            large = [x for x in reads if inliner.sizes.count(x) == member.total]
            siblings = [last_consumer[x] for x in large if x in last_consumer]
            siblings = [m for m in siblings if order[member] - order[m] <= _MAX_DISTANCE]
            produced = sorted(
                (x for x in reads if x in group_of), key=lambda x: -group_of[x].number
            )
            for value in (*produced, *(other.outputs[0] for other in siblings)):
                other = group_of[value]
                if other is current or not other.members or _would_create_cycle(current, other):
                    continue
                joined = sorted(other.members + current.members, key=order.__getitem__)
                if _can_fuse(joined, domain):
                    _merge(current, other, joined)
                    group_of.update((y, current) for m in joined for y in m.outputs)
            last_consumer.update(dict.fromkeys(reads, member))
    return [g for g in dict.fromkeys(group_of.values()) if g.members]


def side_by_side(groups: Sequence[Group]) -> list[list[list[Member]]]:
    """Combine independent groups, so that a GPU runs them in one launch (horizontal fusion).

    Only nearby groups are combined, because each keeps its tensors alive as long as the other does.
    """
    parts: dict[Group, list[list[Member]]] = {}
    recent: list[Group] = []
    for current in sorted(groups, key=lambda g: g.number):
        parts[current] = [current.members]
        if any(member.schedule for member in current.members):
            continue
        for other in recent[-_RECENT:]:
            independent = not (current.upstream & other.bits or other.upstream & current.bits)
            joined = other.members + current.members
            if independent and len(_tensors(joined)) <= _MAX_ARGUMENTS:
                parts[current] = parts.pop(other) + parts[current]
                recent.remove(other)
                _merge(current, other, joined)
                break
        recent.append(current)
    return list(parts.values())


def _would_create_cycle(a: Group, b: Group) -> bool:
    """Return whether a third group must run between the two."""
    return any(
        middle is not first and middle.upstream & first.bits
        for first, last in ((a, b), (b, a))
        for middle in last.producers
    )


def _merge(target: Group, other: Group, members: list[Member]) -> None:
    target.members, target.bits = members, target.bits | other.bits
    target.upstream = (target.upstream | other.upstream) & ~target.bits
    for earlier in other.producers:
        earlier.consumers = earlier.consumers - {other} | {target}
    for later in other.consumers:
        later.producers = later.producers - {other} | {target}
    target.producers = (target.producers | other.producers) - {target, other}
    target.consumers = (target.consumers | other.consumers) - {target, other}
    bits, pending = target.bits | target.upstream, list(target.consumers)
    while pending:
        later = pending.pop()
        if bits & ~later.upstream:
            later.upstream |= bits
            pending += later.consumers


def _tensors(members: Sequence[Member]) -> set[Value]:
    return {x for m in members for x in (*m.outputs, *(load.tensor for load in m.loads))}


def _can_fuse(members: Sequence[Member], domain: type[Domain]) -> bool:
    produced = {y for member in members for y in member.outputs}
    if (
        sum(len(m.fused_nodes) for m in members) > _MAX_NODES
        or len(_tensors(members)) > _MAX_TENSORS
    ):
        return False
    scheduled = [member for member in members if member.schedule]
    if not scheduled:
        return domain.of(members) is not None
    first, *others = scheduled
    if others or any(load.tensor in produced for load in first.loads):
        return False
    return first.schedule is not None and first.schedule.can_fuse(members)
