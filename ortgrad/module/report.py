"""What runs where, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx

from ortgrad.display import Displayed, Table, plural
from ortgrad.engine.observer import Observer
from ortgrad.module.profile import Profile

_COMMONEST = 8


@dataclass(frozen=True)
class GraphReport:
    """One graph that Dynamo captured.

    Attributes:
        pieces: the calls into ONNX Runtime that it became.
        forward: how many nodes of each type ONNX Runtime was given for the forward pass.
        backward: likewise for the backward passes that have been built.
        compile_seconds: from the start of capture to open sessions, later additions included.
        saved_bytes: what its first call kept for backward, parameters aside. Nothing that goes to
            a checkpoint or to other saved-tensor hooks is counted.
        reason: why no earlier graph would do. Empty if it is the first for its code.
    """

    pieces: int
    forward: Mapping[str, int]
    backward: Mapping[str, int]
    compile_seconds: float
    saved_bytes: int
    reason: str

    @classmethod
    def _of(cls, observer: Observer) -> GraphReport:
        nodes = {kind: Counter[str]() for kind in ("forward", "backward")}
        for session, kind in list(observer.sessions.items()):
            if kind in nodes:
                graph = onnx.load_model_from_string(session.model).graph
                nodes[kind].update(
                    node.op_type for node in graph.node if node.op_type != "Constant"
                )
        forward, backward = (dict(counts.most_common()) for counts in nodes.values())
        facts = observer.seconds, observer.saved_bytes, observer.reason
        return cls(len(observer.pieces), forward, backward, *facts)


@dataclass(frozen=True, repr=False)
class Report(Displayed):
    """What a wrapper has compiled. It prints as tables, and shows as such in a notebook.

    Attributes:
        graphs: in the order of their compilation.
        fallbacks: what was left to PyTorch, each with its line and its reason.
        profile: where a step's time went, if that was asked for.
    """

    graphs: tuple[GraphReport, ...]
    fallbacks: tuple[str, ...]
    profile: Profile | None = None

    def _blocks(self) -> Iterator[str | Table]:
        if not (self.graphs or self.fallbacks):
            yield "Nothing is compiled yet: call the model first."
        if self.graphs:
            headings = ["graph", "pieces>", "forward nodes>", "backward nodes>", "saved>"]
            rows = [_cells(number, graph) for number, graph in enumerate(self.graphs, 1)]
            yield Table([*headings, "compile time>", "compiled again because"], rows)
            yield "\n".join(filter(None, map(self._commonest, ("forward", "backward"))))
        if self.fallbacks:
            yield "\n".join(["Left to PyTorch:", *(f"- {left}" for left in self.fallbacks)])
        elif self.graphs:
            yield "Nothing was left to PyTorch."
        if self.profile:
            yield from self.profile._blocks()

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
