"""Naming the gradient templates that a graph uses, for the result of a check."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnx_ir import Graph, Node, Value

from ortgrad.autodiff.registry import Template, differentiable_inputs, find_template, zero
from ortgrad.autodiff.sweep import backward, dependents
from ortgrad.errors import shown
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import is_float, operator_name, tensor


def templates_used(graph: Graph, wrt: Sequence[Value]) -> tuple[str, ...]:
    """Describe the templates between `wrt` and the outputs. If any are the user's, only those."""
    copy = walk.extract(graph, graph.inputs, graph.outputs)
    wrt = [copied for x, copied in zip(graph.inputs, copy.inputs, strict=True) if x in wrt]
    outputs = list(filter(is_float, copy.outputs))
    # The sweep inlines the nodes that have no template, and so uncovers those that do.
    backward(Builder(copy), [(y, tensor(f"{y.name}.grad", y.dtype, y.shape)) for y in outputs], wrt)
    forward = walk.ancestors(copy.outputs)
    active = dependents(copy, wrt)
    return describe_templates(
        n for n in copy if n in forward and not active.isdisjoint(differentiable_inputs(n))
    )


def describe_templates(nodes: Iterable[Node]) -> tuple[str, ...]:
    used = {
        (operator_name(n), rule) for n in nodes if (rule := find_template(n)) not in (None, zero)
    }
    custom = sorted(
        f"the template {_location(rule)} for {name}"
        for name, rule in used
        if _is_user_defined(rule)
    )
    names = sorted({name for name, _ in used} - {"Identity"})
    return tuple(custom or [f"the built-in templates for {', '.join(names)}"] * bool(names))


def _is_user_defined(template: Template | None) -> bool:
    function = getattr(template, "func", template)
    return not str(getattr(function, "__module__", "")).startswith("ortgrad.")


def _location(template: Template | None) -> str:
    function = getattr(template, "func", template)
    code = getattr(function, "__code__", None)
    if code is None:
        return repr(template)
    return f"{code.co_name} ({shown(f'{code.co_filename}:{code.co_firstlineno}')})"
