"""Typed metadata that passes attach to nodes, values, graphs and models. Copies keep it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import onnx_ir as ir

from ortgrad.errors import Source

T = TypeVar("T")
Owner = ir.Node | ir.Value | ir.Graph | ir.Model


class Note(Generic[T]):
    """One key of the `meta` dictionary of an IR object, with a type and a default."""

    def __init__(self, key: str, default: T) -> None:
        self._key, self._default = f"ortgrad.{key}", default

    def of(self, owner: Owner) -> T:
        return owner.meta.get(self._key, self._default)

    def set(self, owner: Owner, value: T) -> None:
        owner.meta[self._key] = value


class Generated(NamedTuple):
    """A generated kernel."""

    code: str  # LLVM IR, as text.
    threaded: bool  # Whether it may have enough work for a second thread.
    nodes: tuple[tuple[str, Source], ...]  # Each fused operator, with its source.


# Of a node.
GENERATED = Note[Generated | None]("generated", None)
SOURCE = Note[Source | None]("source", None)  # The user's operation that it came from.
FINAL = Note("final", False)  # Lowering chose this node, and must not rewrite it again.
SHARED = Note("shared", False)  # Several equal nodes were merged into this one.
ANY_ORDER = Note("any_order", False)  # The node's sum is exact in any order of the terms.
# The node's sum is not split into blocks: it is short, need not be accurate, or is the user's own.
PLAIN_SUM = Note("plain_sum", False)
SAFE_BRANCH = Note("safe_branch", "")  # The branch of an If that is right for every input.
BARRIER = Note("barrier", False)  # The node only makes its consumers wait for its input.
FLOAT_COPY = Note("float_copy", False)  # A float copy of a user's node on quantised values.
FUNCTION = Note[ir.Function | None]("function", None)  # The local function that it calls.

# Of a value.
# The elements of an integer scalar or vector, such as a shape, as dimensions.
SYMBOLIC_VALUE = Note[list[int | ir.SymbolicDim] | None]("symbolic_value", None)
NAME = Note[str | None]("name", None)  # The value's name in the user's ONNX model.
ELEMENT_SHAPE = Note[Any]("element_shape", None)  # The partial shape of a sequence's tensors.

# Of a graph.
INFERRED = Note("inferred", False)  # A builder has already inferred its shapes.
CHECKED = Note("checked", False)  # Its last output tells whether every index was in range.
PINS = Note("pins", False)  # On a GPU, one of its kernels may take pinned memory.

# Of a model.
FILES = Note[list[Path]]("files", [])  # The files that the model was read from.
# The operators that the original model ran in bfloat16 or 8-bit floats.
NARROW_OPERATORS = Note[set[str]]("narrow", set())
