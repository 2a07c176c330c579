"""Registering shape rules, and rules for operators that inference gets wrong or does not know."""

from __future__ import annotations

import string
from collections.abc import Callable

from onnx_ir import DataType, Node, Shape

from ortgrad.errors import UnsupportedError
from ortgrad.graph import inference
from ortgrad.graph.values import Dim, attribute, dims, inputs, rank

ShapeRule = Callable[[Node], None]


def has_shape_rule(op_type: str, domain: str) -> bool:
    return inference.library.registry.has(domain, op_type)


def shape_rule(op_type: str, domain: str = "", since: int = 1) -> Callable[[ShapeRule], ShapeRule]:
    """Register a function that sets the types and shapes of a node's outputs."""

    def register(rule: ShapeRule) -> ShapeRule:
        inference.library.registry.register(domain, op_type, since)(lambda _, node: rule(node))
        return rule

    return register


def subscripts(node: Node) -> tuple[list[str], str]:
    """The subscripts of an Einsum's operands and result, with the ellipsis replaced by letters."""
    equation = attribute(node, "equation").replace(" ", "")
    left, arrow, result = equation.partition("->")
    terms = left.split(",")
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    widths = [
        rank(x) - len(term) + 3 if "..." in term else 0
        for term, x in zip(terms, inputs(node), strict=True)
    ]
    unused = "".join(c for c in string.ascii_letters if c not in equation)[: max(widths)]
    if len(unused) < max(widths):
        raise UnsupportedError("the equation has more axes than there are letters")
    terms = [
        t.replace("...", unused[len(unused) - n :]) for t, n in zip(terms, widths, strict=True)
    ]
    return terms, result.replace("...", unused)


@shape_rule("Einsum", since=12)
def _einsum(node: Node) -> None:
    """Infer an Einsum. An axis may have length 1 in some operands, and then it broadcasts."""
    y = node.outputs[0]
    y.type = inputs(node)[0].type
    terms, result = subscripts(node)
    lengths: dict[str, list[list[Dim]]] = {}
    for term, x in zip(terms, inputs(node), strict=True):
        for letter, dim in zip(term, dims(x), strict=True):
            lengths.setdefault(letter, []).append([dim])
    y.shape = Shape([inference.broadcast(lengths[letter])[0] for letter in result])


@shape_rule("Unique", since=11)
def _unique(node: Node) -> None:
    x, axis, count = inputs(node)[0], attribute(node, "axis"), inference.unknown()
    for y in node.outputs[1:]:
        y.dtype, y.shape = DataType.INT64, Shape([count])
    if len(node.outputs) > 2:
        node.outputs[2].shape = Shape([inference.unknown()])
    node.outputs[0].type = x.type
    shape: list[Dim] = [count] if axis is None else list(dims(x))
    shape[axis or 0] = count
    node.outputs[0].shape = Shape(shape)
