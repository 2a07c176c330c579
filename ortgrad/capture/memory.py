"""Views and in-place edits, as a graph of values that never change.

Each tensor is a chain of views onto a `Memory`. An edit gives the memory a new value, and the
views of it are derived again when they are next read.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onnx_ir import Value

from ortgrad.capture.symbolic import Layout
from ortgrad.capture.translator import Translator, aten
from ortgrad.graph.values import is_float, same_shape
from ortgrad.ops.flow import stop_gradient, surrogate
from ortgrad.torch_internals import OpOverload

_KEEP_ORDER = (aten.view, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach, aten.lift_fresh)


@dataclass(eq=False)
class Memory:
    value: Value
    layout: Layout
    input: int | None = None  # Its position among the piece's tensors, if it comes from outside.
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
    memory: Memory
    steps: tuple[Step, ...]
    value: Value
    edits: int  # The memory's count when `value` was derived.


def read(op: Translator, view: View, apply: Callable[[Step, Value], Value]) -> Value:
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
    if all(step.func.overloadpacket in _KEEP_ORDER for step in view.steps):
        whole = new if same_shape(new, old) else op.reshape_like(new, old)
    else:  # Taking the same view of the elements' numbers tells where each one belongs.
        count = op.numel(old)
        places = op.reshape_like(op.arange(count), old)
        for step in view.steps:
            places = apply(step, places)
        flat = [op.reshape(x, [op.numel(x)]) for x in (old, places, new)]
        whole = op.reshape_like(op.ScatterElements(*flat), old)
    memory.value = whole if tracked or not is_float(old) else surrogate(op, whole, old)
    memory.edits += 1
    memory.autograd_saw_edit |= tracked
