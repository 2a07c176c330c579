"""Replacing a graph's nodes by generated kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from ortgrad.graph import notes, walk
from ortgrad.graph.notes import Generated
from ortgrad.graph.values import source
from ortgrad.kernels.inlining import Inliner
from ortgrad.kernels.kernel import DOMAIN
from ortgrad.kernels.members import Member, Schedule
from ortgrad.kernels.polynomial import Size
from ortgrad.kernels.sizes import Sizes

Parts = Sequence[Sequence[Member]]


class Fusion(NamedTuple):
    """What one kernel has to do."""

    graph: Graph
    sizes: Sizes
    parts: Parts  # None reads what another makes.
    lead: Member  # The one that names it.
    outputs: dict[Value, list[Size]]  # What must reach memory, and in which shape.
    is_trusted: Callable[[Value], bool]  # Whether an input surely has the size that it declares.


class Written(NamedTuple):
    kind: str
    inputs: list[Value]
    outputs: list[Value]
    code: str
    threaded: bool = False


class Backend(Protocol):
    """The writer of one kind of device's kernels."""

    @property
    def schedules(self) -> Mapping[str, type[Schedule]]: ...

    def size_arithmetic(self, graph: Graph) -> Callable[[Node], bool]:
        """A test for the nodes that only compute sizes, which stock kernels keep."""

    def gather(self, graph: Graph, inliner: Inliner) -> Sequence[Parts]:
        """The members of each kernel."""

    def write(self, fusion: Fusion) -> Written | None:
        """None leaves the nodes as they are."""


def fuse(graph: Graph, backend: Backend, permits: Callable[[Node], bool] | None = None) -> None:
    """`permits` is asked once about each node that a kernel could take."""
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
    for parts, members in zip(kernels, groups, strict=True):
        lead = max(members, key=lambda m: (bool(m.schedule), bool(m.reducer), order[m.node]))
        shapes = {y: sizes.shape(shown[y]) for m in members for y in m.outputs if y in needed}
        kernel = backend.write(Fusion(graph, sizes, parts, lead, shapes, is_trusted))
        if kernel is None:
            continue
        assert not any(y in kernel.inputs for member in members for y in member.outputs)
        outputs = [walk.twin(shown[y]) for y in kernel.outputs]
        name = walk.fresh_name(kernel.kind)
        node = Node(DOMAIN, kernel.kind, kernel.inputs, outputs=outputs, name=name)
        taken = sorted({n for member in members for n in member.taken}, key=order.__getitem__)
        nodes = tuple((n.op_type, source(n)) for n in taken)
        notes.GENERATED.set(node, Generated(kernel.code, kernel.threaded, nodes))
        notes.SOURCE.set(node, source(lead.node))
        graph.insert_before(members[0].node, node)
        made.update(zip(kernel.outputs, outputs, strict=True))
    for old, new in made.items():
        _replace(old, new)
        if shown[old] is not old:
            _replace(shown[old], new)


def _replace(old: Value, new: Value) -> None:
    if old.is_graph_output():
        new.name, old.name = old.name, walk.fresh_name("replaced")
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
