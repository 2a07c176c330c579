"""What runs where, and why."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class GraphReport:
    """One graph that Dynamo captured."""

    pieces: int  # The calls into ONNX Runtime that it became.
    nodes: int  # The ONNX nodes in their forward graphs, before lowering.
    compile_seconds: float

    def __str__(self) -> str:
        pieces = f"{self.pieces} piece{'s' * (self.pieces != 1)}"
        return f"{self.nodes} ONNX nodes in {pieces}, {self.compile_seconds:.1f} s to compile"


@dataclass(frozen=True)
class Report:
    graphs: tuple[GraphReport, ...]
    fallbacks: tuple[str, ...]  # What was left to PyTorch, each with its line and its reason.

    def __str__(self) -> str:
        lines = [f"graph {number}: {graph}" for number, graph in enumerate(self.graphs, 1)]
        lines += [f"in PyTorch: {fallback}" for fallback in self.fallbacks]
        return "\n".join(lines) or "Nothing is compiled yet: call the model first."

    __repr__ = __str__
