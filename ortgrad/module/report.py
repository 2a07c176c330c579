"""The report: which parts of a model run in ONNX Runtime, which in PyTorch, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx

from ortgrad.display import Displayed, Table, plural
from ortgrad.engine.compilation import Compilation
from ortgrad.module.profile import Profile
from ortgrad.module.work_meter import percent
from ortgrad.runtime.lowered import LIBRARY, KernelNode
from ortgrad.runtime.session import Session
from ortgrad.targets.base import Role

_COMMONEST, _KERNELS_SHOWN = 8, 24


@dataclass(frozen=True)
class KernelReport:
    """One generated kernel, or one library call.

    Attributes:
        graph: "forward", "backward" or, in a `TrainStep`, "step".
        kind: its schedule, such as "Product", "Pointwise", "Reduction" or "Attention". For a
            library call, what it computes, such as "Conv" or "AttentionGrad".
        nodes: the ONNX nodes that it replaces, in order.
        operators: the PyTorch operators that those came from.
        source: the line that its main node came from.
    """

    graph: str
    kind: str
    nodes: tuple[str, ...]
    operators: tuple[str, ...]
    source: str

    @classmethod
    def _of(cls, session: Session, role: Role, node: KernelNode) -> KernelReport:
        operators = dict.fromkeys(source.operator for _, source in node.took)
        nodes, where = tuple(name for name, _ in node.took), session.graph.sources[node.name]
        return cls(str(role), node.kind.removeprefix(LIBRARY), nodes, tuple(operators), str(where))


@dataclass(frozen=True)
class GraphReport:
    """One graph that Dynamo captured.

    Attributes:
        pieces: the calls into ONNX Runtime that it became.
        forward: how many nodes of each type ONNX Runtime has for the forward pass. A generated
            kernel counts as the nodes that it replaces.
        backward: likewise for the backward passes that have been built.
        compile_seconds: from the start of capture until the sessions are open, later ones too.
        saved_bytes: what its first call kept for backward, parameters aside. Nothing that goes to
            a checkpoint or to other saved-tensor hooks is counted.
        reason: why it had to be recompiled. Empty if it is the first graph for its code.
        kernels: the generated kernels, in the order that they run.
        obstacle: why it has only standard kernels, though generated ones were asked for.
        multiplications: how many eager would have done in the products, convolutions and
            attention that generated kernels have run so far.
        skipped: how many of those were left out, because they would have changed nothing.
        library_calls: on a GPU, the calls of PyTorch's own kernels from inside the graph.
    """

    pieces: int
    forward: Mapping[str, int]
    backward: Mapping[str, int]
    compile_seconds: float
    saved_bytes: int
    reason: str
    kernels: tuple[KernelReport, ...] = ()
    obstacle: str = ""
    multiplications: int = 0
    skipped: int = 0
    library_calls: tuple[KernelReport, ...] = ()

    @classmethod
    def _of(cls, compilation: Compilation) -> GraphReport:
        forward, backward = Counter[str](), Counter[str]()
        kernels, calls = list[KernelReport](), list[KernelReport]()
        for session, role in list(compilation.sessions.items()):
            fused = {node.name: [name for name, _ in node.took] for node in session.graph.kernels}
            nodes = onnx.load_model_from_string(session.graph.model).graph.node
            names = (name for node in nodes for name in fused.get(node.name, [node.op_type]))
            counts = backward if role is Role.BACKWARD else forward
            counts.update(name for name in names if name != "Constant")
            for node in session.graph.kernels:
                listed = calls if node.kind.startswith(LIBRARY) else kernels
                listed.append(KernelReport._of(session, role, node))
        total, skipped = (sum(s.tally[i] for s in list(compilation.sessions)) for i in range(2))
        return cls(
            pieces=len(compilation.pieces),
            forward=dict(forward.most_common()),
            backward=dict(backward.most_common()),
            compile_seconds=compilation.seconds,
            saved_bytes=compilation.saved_bytes,
            reason=compilation.reason,
            kernels=tuple(kernels),
            obstacle=compilation.obstacle,
            multiplications=total,
            skipped=skipped,
            library_calls=tuple(calls),
        )


@dataclass(frozen=True, repr=False)
class Report(Displayed):
    """What a wrapper has compiled. It prints as tables, and shows as such in a notebook.

    Attributes:
        graphs: in the order of their compilation.
        fallbacks: what was left to PyTorch, each with its line and its reason.
        profile: where a step's time went, if that was asked for.
        runtime_share: the part of the arithmetic that ONNX Runtime does, from 0 to 1.
    """

    graphs: tuple[GraphReport, ...]
    fallbacks: tuple[str, ...]
    profile: Profile | None = None
    runtime_share: float = 1.0

    @property
    def skipped_share(self) -> float:
        """The share of the multiplications so far that padding and ignored labels have saved."""
        total = sum(graph.multiplications for graph in self.graphs)
        return sum(graph.skipped for graph in self.graphs) / max(total, 1)

    def _blocks(self) -> Iterator[str | Table]:
        if not (self.graphs or self.fallbacks):
            yield "Nothing is compiled yet: call the model first."
        if self.graphs:
            headings = ["graph", "pieces>", "forward nodes>", "backward nodes>", "saved>"]
            rows = [_cells(number, graph) for number, graph in enumerate(self.graphs, 1)]
            yield Table([*headings, "compile time>", "compiled again because"], rows)
            yield "\n".join(filter(None, map(self._commonest, ("forward", "backward"))))
            yield from self._kernels()
        if self.skipped_share >= 0.005:
            yield f"{self.skipped_share:.0%} of the arithmetic changed nothing, and was skipped."
        if self.fallbacks:
            yield f"ONNX Runtime does {percent(self.runtime_share)} of the arithmetic."
            yield "\n".join(["Left to PyTorch:", *(f"- {fallback}" for fallback in self.fallbacks)])
        elif self.graphs:
            yield "Nothing was left to PyTorch. ONNX Runtime does 100% of the arithmetic."
        if self.profile:
            yield from self.profile._blocks()

    def _kernels(self) -> Iterator[str | Table]:
        for obstacle in dict.fromkeys(graph.obstacle for graph in self.graphs if graph.obstacle):
            yield f"It runs on standard kernels, not generated ones: {obstacle}."
        yield from self._listed("generated kernel", "kernel", "kernels")
        yield from self._listed("library call", "call", "library_calls")

    def _listed(self, heading: str, noun: str, field: str) -> Iterator[str | Table]:
        kernels = (kernel for graph in self.graphs for kernel in getattr(graph, field))
        counts = Counter(
            (k.graph, k.kind, " ".join(k.nodes), ", ".join(k.operators)) for k in kernels
        )
        rows = [[graph, kind, str(count), *rest] for (graph, kind, *rest), count in counts.items()]
        if rows:
            yield Table(["graph", heading, "count>", "nodes", "from"], rows[:_KERNELS_SHOWN])
        if rest := sum(list(counts.values())[_KERNELS_SHOWN:]):
            yield f"And {plural(rest, f'other {noun}')}: see `graphs[0].{field}`."

    def _commonest(self, kind: str) -> str:
        counts = sum((Counter(getattr(graph, kind)) for graph in self.graphs), Counter[str]())
        named = [f"{count} {name}" for name, count in counts.most_common(_COMMONEST)]
        if rest := sum(sorted(counts.values(), reverse=True)[_COMMONEST:]):
            named.append(plural(rest, "other"))
        return f"{kind.capitalize()} nodes: {', '.join(named)}." if named else ""


def _cells(number: int, graph: GraphReport) -> list[str]:
    counts = number, graph.pieces, sum(graph.forward.values()), sum(graph.backward.values())
    seconds = f"{graph.compile_seconds:.1f} s"
    return [*map(str, counts), _size(graph.saved_bytes), seconds, graph.reason]


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.1f} {' KMG'[power]}iB" if power else f"{count} B"
