"""Typed facts that passes attach to nodes, values, graphs and models. Copies keep them."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import onnx_ir as ir

from ortgrad.errors import Source

T = TypeVar("T")
Owner = ir.Node | ir.Value | ir.Graph | ir.Model


class Note(Generic[T]):
    def __init__(self, key: str, default: T) -> None:
        self._key, self._default = f"ortgrad.{key}", default

    def of(self, owner: Owner) -> T:
        return owner.meta.get(self._key, self._default)

    def set(self, owner: Owner, fact: T) -> None:
        owner.meta[self._key] = fact


class Generated(NamedTuple):
    """A generated kernel."""

    code: str  # In LLVM's text.
    threaded: bool  # Whether it may have enough work for a second thread.
    nodes: tuple[tuple[str, Source], ...]  # The operators that it took, and where each came from.


# Of a node.
GENERATED = Note[Generated | None]("generated", None)
SOURCE = Note[Source | None]("source", None)  # The user's operation that it came from.
FINAL = Note("final", False)  # Lowering chose it, and must not rewrite it again.
SHARED = Note("shared", False)  # It stands for several equal nodes.
ANY_ORDER = Note("any_order", False)  # Its sum is exact, whatever the order of the terms.
PLAIN_SUM = Note("plain_sum", False)  # Its sum is short, or rough will do, or it is the user's.
SAFE_BRANCH = Note("safe_branch", "")  # Of an If: the branch that is right for every input.
BARRIER = Note("barrier", False)  # It is there to make its readers wait for its input.
TWIN = Note("twin", False)  # It repeats a node of the user's on floats, for its gradient.
FUNCTION = Note[ir.Function | None]("function", None)  # The local function that it calls.

# Of a value.
SYMBOLIC_VALUE = Note[list[int | ir.SymbolicDim] | None]("symbolic_value", None)  # As sizes.
NAME = Note[str | None]("name", None)  # What it is called in the user's ONNX model.
ELEMENT_SHAPE = Note[Any]("outline", None)  # What the shapes in a sequence have in common.

# Of a graph.
INFERRED = Note("inferred", False)  # A builder has already inferred its shapes.
CHECKED = Note("checked", False)  # Its last output tells whether every index was in range.
PINS = Note("pins", False)  # On a GPU, one of its kernels may take pinned memory.

# Of a model.
FILES = Note[list[Path]]("files", [])  # What it was read from.
NARROW_OPERATORS = Note[set[str]]("narrow", set())  # Those it had in bfloat16 or 8-bit floats.
