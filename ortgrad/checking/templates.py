"""Naming the gradient templates behind a graph."""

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
    """Those between these inputs and the graph's outputs. The user's own hide the built-in ones."""
    copy = walk.extract(graph, graph.inputs, graph.outputs)
    wrt = [twin for x, twin in zip(graph.inputs, copy.inputs, strict=True) if x in wrt]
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
    own = sorted(f"the template {_place(rule)} for {name}" for name, rule in used if _is_own(rule))
    names = sorted({name for name, _ in used} - {"Identity"})
    return tuple(own or [f"the built-in templates for {', '.join(names)}"] * bool(names))


def _is_own(template: Template | None) -> bool:
    function = getattr(template, "func", template)
    return not str(getattr(function, "__module__", "")).startswith("ortgrad.")


def _place(template: Template | None) -> str:
    function = getattr(template, "func", template)
    code = getattr(function, "__code__", None)
    if code is None:
        return repr(template)
    return f"{code.co_name} ({shown(f'{code.co_filename}:{code.co_firstlineno}')})"
