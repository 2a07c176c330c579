"""Gradient templates, by domain, operator and opset."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from onnx_ir import Node, Value

from ortgrad.graph.values import opset
from ortgrad.graph.walk import operands

Gradients = Value | Sequence[Value | None] | None
Template = Callable[..., Gradients]
T = TypeVar("T", bound=Template)

_templates: dict[tuple[str, str], dict[int, Template]] = {}
_differentiable_inputs: dict[tuple[str, str], tuple[int, ...]] = {}
_tables: dict[tuple[str, str], tuple[int, ...]] = {}


def register_gradient(op_type: str, domain: str = "", since: int = 1) -> Callable[[T], T]:
    """Register the decorated function as the gradient of an ONNX operator.

    It is called as `template(op, node, *cotangents)`: `op` builds nodes, `node` is the forward
    `onnx_ir.Node`, and there is one cotangent for each of the node's outputs, None where that is
    zero. It returns a gradient for each input, in order. None means zero, and trailing Nones may be
    left out. Broadcasting is undone by the caller. For example::

        @register_gradient("Sigmoid")
        def sigmoid(op, node, dy):
            y = node.outputs[0]
            return dy * y * (1 - y)

    The template serves opset `since` and later ones, up to the next that has its own. It replaces
    an earlier one with the same arguments.
    """
    if not isinstance(op_type, str):
        raise TypeError('register_gradient takes an operator\'s name: @register_gradient("Relu")')

    def register(template: T) -> T:
        key = ("" if domain == "ai.onnx" else domain, op_type)
        _templates.setdefault(key, {})[since] = template
        return template

    return register


def zero(*_: Any) -> None:
    """The template of an operator whose derivative is zero."""


def register_zero(*op_types: str, domain: str = "") -> None:
    for op_type in op_types:
        register_gradient(op_type, domain)(zero)


def register_differentiable_inputs(
    op_type: str, positions: tuple[int, ...], domain: str = ""
) -> None:
    """Declare that only these inputs affect the gradient. The others get None, not zeros."""
    _differentiable_inputs[domain, op_type] = positions


def differentiable_inputs(node: Node) -> list[Value]:
    """The operands through which a gradient can reach the node's outputs."""
    positions = _differentiable_inputs.get((node.domain, node.op_type))
    if positions is None:
        return operands(node)
    return [value for i, value in enumerate(node.inputs) if i in positions and value is not None]


def register_tables(op_type: str, positions: tuple[int, ...], domain: str = "") -> None:
    """Declare that these inputs are fixed tables, not weights, although they have gradients."""
    _tables[domain, op_type] = positions


def is_table(node: Node, position: int) -> bool:
    return position in _tables.get((node.domain, node.op_type), ())


def has_template(domain: str, op_type: str) -> bool:
    return (domain, op_type) in _templates


def find_template(node: Node) -> Template | None:
    versions = _templates.get((node.domain, node.op_type), {})
    since = max((version for version in versions if version <= opset(node)), default=None)
    return None if since is None else versions[since]


def has_users_template(node: Node) -> bool:
    """Whether a user registered the node's template. If so, nothing may rewrite the node first."""
    template = find_template(node)
    module = getattr(getattr(template, "func", template), "__module__", None) or ""
    return template is not None and not module.startswith("ortgrad.")


def templates() -> Iterator[tuple[str, str, int, Template]]:
    """Every template, with its domain, operator and first opset."""
    for (domain, op_type), versions in sorted(_templates.items()):
        for since in sorted(versions):
            yield domain, op_type, since, versions[since]
