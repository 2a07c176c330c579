"""Rounding, and division that rounds or leaves a remainder."""

from __future__ import annotations

from typing import Any

from onnx_ir import Value

from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.graph.checks import require
from ortgrad.graph.values import is_float, scalar
from ortgrad.ops.elementary import with_sign_of
from ortgrad.ops.routing import with_slopes


def _rounding(op_type: str) -> Any:
    return lambda op, x: op.emit(op_type, x) if is_float(x) else x


translation(aten.floor.default)(_rounding("Floor"))
translation(aten.ceil.default)(_rounding("Ceil"))
translation(aten.round.default)(_rounding("Round"))


@translation(aten.round.decimals)
def round_decimals(op: Translator, x: Value, decimals: int) -> Value:
    (x,), scale = op.promote(x), 10.0 ** abs(decimals)
    if decimals < 0:
        return op.Round(x / scale) * scale
    return op.Round(x * scale) / scale


@translation(aten.trunc.default)
def trunc(op: Translator, x: Value) -> Value:
    return with_sign_of(op, op.Floor(op.Abs(x)), x) if is_float(x) else x


@translation(aten.frac.default)
def frac(op: Translator, x: Value) -> Value:
    return x - trunc(op, x)


def _nonzero(op: Translator, divisor: Value) -> Value:
    """Fail the run on an integer divisor of zero.

    PyTorch raises an error for it, and Div in ONNX Runtime 1.22 kills the process.
    """
    return divisor if scalar(divisor) else require(op, divisor, op.Not(op.Equal(divisor, 0)))


def _overshoots(op: Translator, rest: Value, b: Value) -> Value:
    """Whether a quotient rounded towards zero, with remainder `rest`, is above the floor."""
    return op.And(op.Not(op.Equal(rest, 0)), op.Xor(op.Less(rest, 0), op.Less(b, 0)))


def _quotient(op: Translator, a: Value, b: Value, mode: str) -> Value:
    if not is_float(a):
        b = _nonzero(op, b)
        whole = a / b
        excess = _overshoots(op, a - whole * b, b)
        return whole - op.cast_like(excess, a) if mode == "floor" else whole
    if mode == "trunc":
        return trunc(op, a / b)
    # floor(a / b) would be one too high where the division rounds up to an integer.
    rest = op.Mod(a, b, fmod=1)
    whole = (a - rest) / b - op.cast_like(_overshoots(op, rest, b), a)
    return op.Round(op.Where(op.Equal(b, 0), a / b, whole))


@translation(aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(op: Translator, a: Any, b: Any, rounding_mode: str | None) -> Value:
    a, b = op.promote(a, b)
    return _quotient(op, a, b, rounding_mode) if rounding_mode else a / b


@translation(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(op: Translator, a: Any, b: Any) -> Value:
    return div(op, a, b, "floor")


def _remainder(op: Translator, a: Any, b: Any, mode: str) -> Value:
    a, b = op.promote(a, b)
    if not is_float(a) and mode == "floor":
        return op.Mod(a, _nonzero(op, b))
    if not is_float(a):
        # Before ONNX Runtime 1.32, integer Mod with fmod=1 is inexact above 2 ** 53.
        return a - _quotient(op, a, b, mode) * b
    rest = op.Mod(a, b, fmod=1)
    if mode == "floor":
        rest = op.Where(_overshoots(op, rest, b), rest + b, rest)
    return with_slopes(op, rest, a, op.cast_like(1, a), b, -_quotient(op, a, b, mode))


@translation(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(op: Translator, a: Any, b: Any) -> Value:
    return _remainder(op, a, b, "floor")


@translation(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(op: Translator, a: Any, b: Any) -> Value:
    return _remainder(op, a, b, "trunc")
