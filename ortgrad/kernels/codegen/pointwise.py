"""Element-wise operators as formulas. Each takes its operands, then its attributes by name."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from ortgrad.kernels.codegen import elementary
from ortgrad.kernels.codegen.elementary import exp, log, normal, sigmoid, tanh
from ortgrad.kernels.codegen.language import Var, fma, where

_TANH_SCALE = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715


def is_nan(x: Var) -> Var:
    return x.differs(x)


def maximum(a: Var, b: Var) -> Var:
    """Return the larger operand. A NaN propagates, as in PyTorch."""
    return where((a > b) | is_nan(a), a, b)


def minimum(a: Var, b: Var) -> Var:
    return where((a < b) | is_nan(a), a, b)


def _tanh_gate(x: Var) -> Var:
    """Return the gate (1 + tanh(u)) / 2 of the approximate GELU, computed as sigmoid(2u)."""
    return sigmoid(x * fma(x * x, _TANH_SCALE * _CUBIC, _TANH_SCALE))


def gelu(x: Var, approximate: str = "none") -> Var:
    return x * (_tanh_gate(x) if approximate == "tanh" else normal(x)[0])


def gelu_grad(dy: Var, x: Var, approximate: str = "none") -> Var:
    if approximate == "tanh":
        gate, slope = _tanh_gate(x), fma(x * x, 3 * _TANH_SCALE * _CUBIC, _TANH_SCALE)
        return dy * gate * fma(x * slope, 1 - gate, 1)
    cdf, density = normal(x)
    return dy * fma(x, density, cdf)


def silu_grad(dy: Var, x: Var) -> Var:
    gate = sigmoid(x)
    return dy * fma(x * gate, 1 - gate, gate)


def is_inf(x: Var, detect_negative: int = 1, detect_positive: int = 1) -> Var:
    return x.equals(math.inf) & detect_positive | x.equals(-math.inf) & detect_negative


def sign(x: Var) -> Var:
    return where(is_nan(x), x, (x > 0).to(x.kind) - (x < 0).to(x.kind))


def _fold(function: Callable[[Var, Var], Var]) -> Callable[..., Var]:
    return lambda *operands: functools.reduce(function, operands)


# These formulas take integers and floats.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": _fold(maximum),
    "Min": _fold(minimum),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Relu": lambda x: where(x < 0, 0, x),
    "Sign": sign,
    "Sub": operator.sub,
    "Sum": _fold(operator.add),
}
# These formulas take booleans too.
LOGIC: dict[str, Callable[..., Any]] = {
    "And": operator.and_,
    "Equal": Var.equals,
    "KeepWhere": lambda x, mask: where(mask, x, 0),
    "Not": operator.invert,
    "Or": operator.or_,
    "Where": where,
    "Xor": operator.xor,
}
# These formulas take float32 and float64.
REAL: dict[str, Callable[..., Any]] = {
    "Ceil": lambda x: x.apply("ceil"),
    "Div": operator.truediv,
    "Exp": exp,
    "Floor": lambda x: x.apply("floor"),
    "Gate": sigmoid,
    "HardSwish": lambda x: x * where(x < -3, 0, where(x > 3, 6, x + 3)) / 6,
    "IsInf": is_inf,
    "IsNaN": is_nan,
    "LeakyRelu": lambda x, alpha=0.01: where(x > 0, x, x * alpha),
    "Log": log,
    "PRelu": lambda x, slope: where(x > 0, x, x * slope),
    "Reciprocal": lambda x: 1 / x,
    "ReluGrad": lambda dy, y: where(y.equals(0), 0, dy),
    "Round": lambda x: x.apply("roundeven"),
    "ScaleWhere": lambda x, mask, scale: x * where(mask, x.k.constant(scale, x.kind), 0),
    "Sigmoid": functools.partial(sigmoid, to_subnormals=True),
    "SigmoidGrad": lambda dy, y: dy * (y * (1 - y)),
    "Silu": lambda x: x * sigmoid(x),
    "SiluGrad": silu_grad,
    "Sqrt": lambda x: x.apply("sqrt"),
    "Tanh": tanh,
    "TanhGrad": lambda dy, y: dy * (1 - y * y),
}
# These formulas take only float32.
SINGLE: dict[str, Callable[..., Any]] = {"Erf": elementary.erf, "Gelu": gelu, "GeluGrad": gelu_grad}
FORMULAS = ARITHMETIC | LOGIC | REAL | SINGLE

# These formulas need tens of instructions. The others need one or two.
COSTLY = frozenset(("Exp", "Gate", "Log", "Sigmoid", "Silu", "SiluGrad", "Tanh", *SINGLE))
