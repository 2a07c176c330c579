"""Replacing a graph's nodes by generated kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from ortgrad.graph import notes, walk
from ortgrad.graph.notes import Generated
from ortgrad.graph.values import source
from ortgrad.kernels.grouping import group
from ortgrad.kernels.inlining import Inliner
from ortgrad.kernels.kernel import DOMAIN, Kernel
from ortgrad.kernels.members import Member
from ortgrad.kernels.processor import Processor
from ortgrad.kernels.sizes import Sizes
from ortgrad.kernels.sweeps import Plan, Sweeps


def fuse(graph: Graph, processor: Processor, permits: Callable[[Node], bool] | None = None) -> None:
    """`permits` is asked once about each node that a kernel could take."""
    _fuse(graph, processor, permits, Sizes(), is_main=True)
    walk.prune(graph)
    graph.sort()


def _fuse(
    graph: Graph,
    processor: Processor,
    permits: Callable[[Node], bool] | None,
    sizes: Sizes,
    is_main: bool,
) -> None:
    inliner = Inliner(graph, sizes, permits)
    for body, known in inliner.subgraphs:
        _fuse(body, processor, permits, known, is_main=False)
    groups = group(graph, inliner)
    homes = {y: i for i, members in enumerate(groups) for m in members for y in m.outputs}
    demands = {y: inliner.demands(y) for y in homes}
    needed = {y for y in homes if demands[y]}
    for i, members in enumerate(groups):
        needed.update(x.tensor for m in members for x in m.loads if homes.get(x.tensor, i) != i)
    # A kernel writes its result in the one shape that stock nodes want, which saves them a copy.
    shown = {y: found[0] if len(found) == 1 else y for y, found in demands.items()}

    def is_trusted(x: Value) -> bool:
        """ONNX Runtime checks the static sizes of the main graph's inputs."""
        given = is_main and x.is_graph_input() and x.shape is not None and x.shape.is_static()
        return given or x in homes or x.const_value is not None

    order = {node: i for i, node in enumerate(graph)}
    made: dict[Value, Value] = {}
    for members in groups:
        k = Kernel(processor, sizes, is_trusted)
        lead = max(members, key=lambda m: (bool(m.schedule), bool(m.reducer), order[m.node]))
        with k.body():
            for y in (y for member in members for y in member.outputs if y in needed):
                k.write(y, sizes.shape(shown[y]))
            name = _write(k, lead, members, needed)
        assert not any(y in k.inputs for member in members for y in member.outputs)
        outputs = [walk.twin(shown[y]) for y in k.outputs]
        node = Node(DOMAIN, name, list(k.inputs), outputs=outputs, name=walk.fresh_name(name))
        taken = sorted({n for member in members for n in member.taken}, key=order.__getitem__)
        nodes = tuple((n.op_type, source(n)) for n in taken)
        notes.GENERATED.set(node, Generated(str(k), k.threaded, nodes))
        notes.SOURCE.set(node, source(lead.node))
        graph.insert_before(members[0].node, node)
        made.update(zip(k.outputs, outputs, strict=True))
    for old, new in made.items():
        _replace(old, new)
        if shown[old] is not old:
            _replace(shown[old], new)


def _write(k: Kernel, lead: Member, members: Sequence[Member], needed: set[Value]) -> str:
    if lead.schedule:
        lead.schedule.write(k, members, needed)
        return lead.schedule.name
    plan = Plan.of(members)
    assert plan is not None
    Sweeps(k, plan, needed).write()
    return "Reduction" if plan.reductions else "Pointwise"


def _replace(old: Value, new: Value) -> None:
    if old.is_graph_output():
        new.name, old.name = old.name, walk.fresh_name("replaced")
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
