"""Registering the body of an operator whose schema grows with each release of ONNX Runtime."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir import Node, Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph import inference
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT, Body, as_tuple, infer_from_body, register_body
from ortgrad.graph.shape_rules import shape_rule
from ortgrad.graph.values import HALF, is_float
from ortgrad.ops.norms import widen

_REMEDY = "Export the model without this fusion, or add a template with ortgrad.register_gradient."


def fused(*op_types: str, domain: str = MICROSOFT, wide: bool = False) -> Callable[[Body], Body]:
    """Register a body. A node with an input or attribute that the body lacks is refused.

    With `wide`, the body computes half-precision inputs in float32, as the kernel does.
    """

    def register(body: Body) -> Body:
        parameters = list(inspect.signature(body).parameters.values())[1:]
        names = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        count = len(parameters) - len(names)

        def checked(op: Builder, *operands: Value | None, **settings: Any) -> Any:
            for position, x in enumerate(operands[count:], count):
                if x is not None:
                    raise UnsupportedError(f"its input {position} is not supported", remedy=_REMEDY)
            refuse(**dict.fromkeys(settings.keys() - names, True))
            first = operands[0]
            if not wide or first is None or first.dtype not in HALF:
                return body(op, *operands[:count], **settings)
            results = body(op, *(x and widen(op, x) for x in operands[:count]), **settings)
            return [op.cast_like(y, first) if y and is_float(y) else y for y in as_tuple(results)]

        for op_type in op_types:
            _infer_by_body(op_type, domain)
            register_body(op_type, domain, stock=True)(checked)
        return body

    return register


def _infer_by_body(op_type: str, domain: str) -> None:
    """Infer shapes from the body. The library's rule may guess sizes, so it is only a fallback."""
    fallback = inference.library_rule(op_type, domain)

    @shape_rule(op_type, domain)
    def infer(node: Node) -> None:
        with contextlib.suppress(UnsupportedError):
            return infer_from_body(node)
        fallback(node)


def refuse(**features: object) -> None:
    """Raise an error that names the first of these inputs or attributes that is set."""
    for name, value in sorted(features.items()):
        if value:
            raise UnsupportedError(f"its {name} is not supported", remedy=_REMEDY)


def of_rank(x: Value, count: int) -> Value:
    """Return `x`. If its rank is unknown, first record the rank that its operator requires."""
    if x.shape is None:
        x.shape = ir.Shape([inference.unknown() for _ in range(count)])
    return x
