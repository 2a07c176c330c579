"""Python's arithmetic on symbolic numbers, where sympy would give a different result.

Sympy ignores `round`'s digits, evaluates `1 // 0.1` to 10, and regroups floats before they are
rounded to integers. In these cases the sizes are specialized, and Python computes the number.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ortgrad import dynamo_internals as dynamo
from ortgrad import torch_internals as internals
from ortgrad.capture import nodes as kinds
from ortgrad.capture.symbolic import SYMBOLIC

_NUMBERS = (int, float, *SYMBOLIC)
_FLOATS = (float, torch.SymFloat)
_REGROUPED = "ortgrad.regrouped"  # A `meta` key: sympy may have regrouped the node's floats.
# Step functions, which can turn a rounding error into a different result.
_STEP_FUNCTIONS = {"sym_int", "int", "trunc", "floor", "ceil", "round", "is_integer"}
_STEP_FUNCTIONS |= {"eq", "ne", "lt", "le", "gt", "ge"}


def run_node(
    original: Callable[..., Any], tracer: Any, node: fx.Node, args: Any, *rest: Any
) -> Any:
    """Compute a node's example value. A node that sympy would get wrong becomes a constant."""
    if _on_numbers(node) and any(isinstance(x, SYMBOLIC) for x in args):
        name = kinds.name_of(node).strip("_")
        inherited = any(other.meta.get(_REGROUPED) for other in node.all_input_nodes)
        if _is_inexact(name, args) or (inherited and name in _STEP_FUNCTIONS):
            value = _in_python(node)
            node.op, node.target = "call_function", operator.getitem
            node.args, node.kwargs = ((value,), 0), {}
            return value
        node.meta[_REGROUPED] = inherited or _regroups(name, args)
    return original(tracer, node, args, *rest)


def _on_numbers(node: fx.Node) -> bool:
    operands = [kinds.example(other) for other in node.all_input_nodes]
    numbers = bool(operands) and all(isinstance(x, _NUMBERS) for x in operands)
    name = kinds.name_of(node)
    plain = node.op == "call_method" or getattr(node.target, "__module__", "") in kinds.PURE_PYTHON
    return numbers and node.op.startswith("call_") and (plain or "sym_" in name)


def _is_inexact(name: str, args: Any) -> bool:
    if name == "round":
        return len(args) > 1 and args[1] is not None
    divides = name in ("floordiv", "ifloordiv", "mod", "imod")
    if divides and any(isinstance(x, _FLOATS) for x in args):
        return True
    # Sympy also simplifies `n // 4 // -2` to `n // -8`.
    nested = divides and not internals.expression(args[0]).is_Atom
    return nested and name.endswith("floordiv") and dynamo.is_negative(args[1])


def _regroups(name: str, args: Any) -> bool:
    """Whether sympy may merge this operation on floats with an earlier one."""
    floats = [internals.expression(x) for x in args if isinstance(x, torch.SymFloat)]
    if name in ("mul", "imul"):
        return any(x.is_Add or x.is_Mul or x.is_Pow for x in floats)
    if name in ("add", "iadd", "sub", "isub"):
        several = sum(isinstance(x, SYMBOLIC) for x in args) > 1
        return any(several or x.is_Add for x in floats)
    return False


def _in_python(node: fx.Node) -> Any:
    """Evaluate the node in Python, with a guard on each symbolic number that it reads."""
    values: dict[fx.Node, Any] = {}

    def value(node: fx.Node) -> Any:
        if node not in values:
            if _on_numbers(node):
                values[node] = kinds.execute(node, {x: value(x) for x in node.all_input_nodes})
            else:
                values[node] = dynamo.specialize_number(kinds.example(node))
        return values[node]

    return value(node)
