"""Computing a traced graph's symbolic sizes and shape guards with ONNX operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import sympy
from onnx_ir import DataType, Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph.builder import Builder

# The ONNX operator for each class of sympy or PyTorch. These compute in float64, which holds any
# size exactly.
_OPERATORS = {
    "Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "And": "And", "Or": "Or",
    "Pow": "Pow", "FloatPow": "Pow", "PowByNatural": "Pow", "IntTrueDiv": "Div",
    "FloatTrueDiv": "Div", "Equality": "Equal", "StrictLessThan": "Less", "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater", "GreaterThan": "GreaterOrEqual", "Not": "Not", "Abs": "Abs",
    "ToFloat": "Identity", "Identity": "Identity", "FloorToInt": "Floor", "floor": "Floor",
    "CeilToInt": "Ceil", "ceiling": "Ceil", "RoundToInt": "Round", "OpaqueUnaryFn_sqrt": "Sqrt",
    "OpaqueUnaryFn_log": "Log", "OpaqueUnaryFn_exp": "Exp",
}  # fmt: skip


def _floor_divide(op: Builder, a: Value, b: Value) -> Value:
    return op.Floor(op.Div(a, b))


def _modulo(op: Builder, a: Value, b: Value) -> Value:
    return op.Sub(a, op.Mul(b, _floor_divide(op, a, b)))


def _truncate(op: Builder, a: Value) -> Value:
    return op.cast(op.cast(a, DataType.INT64), DataType.DOUBLE)


_COMPOSED: dict[str, Callable[..., Value]] = {
    "FloorDiv": _floor_divide,
    "CleanDiv": _floor_divide,
    "Mod": _modulo,
    "PythonMod": _modulo,
    "TruncToInt": _truncate,
    "TruncToFloat": _truncate,
    "Unequality": lambda op, a, b: op.Not(op.Equal(a, b)),
}


def compute_size(op: Builder, expr: Any, sizes: Mapping[sympy.Symbol, Value]) -> Value:
    """Compute a sympy expression as a value of shape [1], from such a value for each symbol."""
    if expr in sizes:
        return sizes[expr]
    if (expr.is_Add or expr.is_Mul) and all(x in sizes or x.is_Integer for x in expr.args):
        # Shape inference can follow int64 arithmetic, which lets `Trainer` fuse the nodes that use
        # this size.
        terms = (sizes[x] if x in sizes else op.const([int(x)]) for x in expr.args)
        return functools.reduce(op.Add if expr.is_Add else op.Mul, terms)
    if expr.is_Number:
        return op.const([float(expr)], DataType.DOUBLE)
    if expr in (sympy.true, sympy.false):
        return op.const([bool(expr)])
    kind = type(expr).__name__
    if kind not in _OPERATORS and kind not in _COMPOSED:
        raise UnsupportedError(
            f"the module computes {expr} from a dynamic axis, and a file cannot",
            remedy="Leave that axis out of `dynamic_axes`.",
        )
    operands = [compute_size(op, term, sizes) for term in expr.args]
    operands = [x if x.dtype == DataType.BOOL else op.cast(x, DataType.DOUBLE) for x in operands]
    if kind in _COMPOSED:
        return _COMPOSED[kind](op, *operands)
    emit = functools.partial(op.emit, _OPERATORS[kind])
    return emit(*operands) if len(operands) == 1 else functools.reduce(emit, operands)
