"""Views and in-place edits, expressed as a graph of immutable values.

Each tensor is a chain of views onto a `Memory`. An edit gives the memory a new value, and its views
are derived again when they are next read.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onnx_ir import Value

from ortgrad.capture.symbolic import Layout
from ortgrad.capture.translator import Translator, aten
from ortgrad.capture.view_inverses import ON_PAIRS, inverse_of
from ortgrad.errors import UnsupportedError
from ortgrad.graph.values import is_float
from ortgrad.ops.complex_pairs import each_part
from ortgrad.ops.routing import stop_gradient, straight_through
from ortgrad.torch_internals import OpOverload


@dataclass(eq=False)
class Memory:
    """A tensor's storage, and the value that it holds now."""

    value: Value
    layout: Layout
    input: int | None = None  # Its position among the piece's input tensors, if it is one.
    edits: int = 0
    autograd_saw_edit: bool = False


@dataclass(frozen=True, eq=False)
class Step:
    """One view operator, without the tensor that it is applied to."""

    func: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Layout]
    index: int | None  # Which result, if the operator returns a list.
    detaches: bool


@dataclass(eq=False)
class View:
    """A tensor: a memory, and the view operators that lead from it to the tensor."""

    memory: Memory
    steps: tuple[Step, ...]
    value: Value
    edits: int  # The memory's count of edits when `value` was derived.


def read(op: Translator, view: View, apply: Callable[[Step, Value], Value]) -> Value:
    """The view's current value. `apply` translates one step."""
    if view.edits != view.memory.edits:
        value = view.memory.value
        for step in view.steps:
            value = apply(step, value)
            value = stop_gradient(op, value) if step.detaches and is_float(value) else value
        view.value, view.edits = value, view.memory.edits
    return view.value


def write(
    op: Translator, view: View, new: Value, apply: Callable[[Step, Value], Value], *, tracked: bool
) -> None:
    """Edit a view. An edit that autograd does not track changes data but not gradients."""
    memory, old = view.memory, view.memory.value
    whole = _with_view(op, old, view.steps, new, apply)
    memory.value = whole if tracked or not is_float(old) else straight_through(op, whole, old)
    memory.edits += 1
    memory.autograd_saw_edit |= tracked


def _with_view(
    op: Translator, old: Value, steps: tuple[Step, ...], new: Value, apply: Callable[..., Value]
) -> Value:
    """Return `old`, with the elements that the steps select replaced by `new`."""
    if not steps:
        return op.reshape_like(new, old)
    step = steps[0]
    if inverse := inverse_of(step.func, step.args):
        new = _with_view(op, apply(step, old), steps[1:], new, apply)
        if step.results[0].paired and step.func not in ON_PAIRS:
            return each_part(op, lambda *parts: inverse(op, *parts, *step.args), old, new)
        return inverse(op, old, new, *step.args)
    # Applying the same views to the flat indices shows where each element belongs.
    indices = op.reshape_like(op.arange(op.numel(old)), old)
    for step in steps:
        if step.func is aten._conj.default:
            raise UnsupportedError("it edits a conjugate view of scattered elements")
        indices = apply(step, indices)
    flat = [op.reshape(x, [op.numel(x)]) for x in (old, indices, new)]
    return op.reshape_like(op.ScatterElements(*flat), old)
