"""Replacing a graph's nodes by generated kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from ortgrad.graph import notes, walk
from ortgrad.graph.notes import Generated
from ortgrad.graph.values import source
from ortgrad.kernels.codegen.kernel import DOMAIN
from ortgrad.kernels.fuser.group_members import Member, Schedule
from ortgrad.kernels.fuser.inlining import Inliner
from ortgrad.kernels.symbolic.polynomial import Size
from ortgrad.kernels.symbolic.sizes import Sizes

Parts = Sequence[Sequence[Member]]


class Fusion(NamedTuple):
    """What one kernel has to do."""

    graph: Graph
    sizes: Sizes
    parts: Parts  # Independent groups that share one launch.
    lead: Member  # The member that gives the kernel its name and its source line.
    outputs: dict[Value, list[Size]]  # The values to store, with their shapes.
    is_trusted: Callable[[Value], bool]  # Whether an input's size needs no check at run time.


class Written(NamedTuple):
    kind: str
    inputs: list[Value]
    outputs: list[Value]
    code: str
    threaded: bool = False


class Backend(Protocol):
    """Writes kernels for one kind of device."""

    @property
    def schedules(self) -> Mapping[str, type[Schedule]]: ...

    def size_arithmetic(self, graph: Graph) -> Callable[[Node], bool]:
        """A predicate for nodes that only compute sizes. Those are left to stock kernels."""

    def gather(self, graph: Graph, inliner: Inliner) -> Sequence[Parts]:
        """Group the graph's nodes into kernels."""

    def write(self, fusion: Fusion) -> Written | None:
        """Write one kernel, or return None to leave its nodes unfused."""


def fuse(graph: Graph, backend: Backend, permits: Callable[[Node], bool] | None = None) -> None:
    """Fuse in place. `permits` is called once for each fusible node, and can exclude it."""
    _fuse(graph, backend, permits, Sizes(), is_main=True)
    walk.prune(graph)
    graph.sort()


def _fuse(
    graph: Graph,
    backend: Backend,
    permits: Callable[[Node], bool] | None,
    sizes: Sizes,
    is_main: bool,
) -> None:
    inliner = Inliner(graph, sizes, backend.schedules, backend.size_arithmetic(graph), permits)
    for body, known in inliner.subgraphs:
        _fuse(body, backend, permits, known, is_main=False)
    kernels = backend.gather(graph, inliner)
    groups = [[member for part in parts for member in part] for parts in kernels]
    kernel_of = {y: i for i, members in enumerate(groups) for m in members for y in m.outputs}
    external_uses = {y: inliner.external_uses(y) for y in kernel_of}
    needed = {y for y in kernel_of if external_uses[y]}
    for i, members in enumerate(groups):
        needed.update(x.tensor for m in members for x in m.loads if kernel_of.get(x.tensor, i) != i)
    # If stock nodes read a result in only one shape, the kernel writes that shape, to save a copy.
    stored_as = {y: found[0] if len(found) == 1 else y for y, found in external_uses.items()}

    def is_trusted(x: Value) -> bool:
        """ONNX Runtime checks the static sizes of the main graph's inputs."""
        given = is_main and x.is_graph_input() and x.shape is not None and x.shape.is_static()
        return given or x in kernel_of or x.const_value is not None

    order = {node: i for i, node in enumerate(graph)}
    made: dict[Value, Value] = {}
    for parts, members in zip(kernels, groups, strict=True):
        lead = max(members, key=lambda m: (bool(m.schedule), bool(m.reducer), order[m.node]))
        shapes = {y: sizes.shape(stored_as[y]) for m in members for y in m.outputs if y in needed}
        kernel = backend.write(Fusion(graph, sizes, parts, lead, shapes, is_trusted))
        if kernel is None:
            continue
        assert not any(y in kernel.inputs for member in members for y in member.outputs)
        outputs = [walk.copy_value(stored_as[y]) for y in kernel.outputs]
        name = walk.fresh_name(kernel.kind)
        node = Node(DOMAIN, kernel.kind, kernel.inputs, outputs=outputs, name=name)
        taken = sorted({n for member in members for n in member.fused_nodes}, key=order.__getitem__)
        nodes = tuple((n.op_type, source(n)) for n in taken)
        notes.GENERATED.set(node, Generated(kernel.code, kernel.threaded, nodes))
        notes.SOURCE.set(node, source(lead.node))
        graph.insert_before(members[0].node, node)
        made.update(zip(kernel.outputs, outputs, strict=True))
    for old, new in made.items():
        _replace(old, new)
        if stored_as[old] is not old:
            _replace(stored_as[old], new)


def _replace(old: Value, new: Value) -> None:
    if old.is_graph_output():
        new.name, old.name = old.name, walk.fresh_name("replaced")
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
