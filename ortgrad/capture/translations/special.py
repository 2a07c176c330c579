"""Error, gamma and Bessel functions."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from onnx_ir import Value

from ortgrad.capture.translations.clamp import NAN_RANK, eager_slopes
from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.ops import special


def _unary(function: Any, **settings: int) -> Any:
    return lambda op, x: function(op, *op.promote(x), **settings)


translation(aten.erfc.default)(_unary(special.erfc))
translation(aten.special_erfcx.default)(_unary(special.erfcx))
translation(aten.erfinv.default)(_unary(special.erfinv))
translation(aten.special_ndtri.default)(_unary(special.ndtri))
translation(aten.special_log_ndtr.default)(_unary(special.log_ndtr))
translation(aten.lgamma.default)(_unary(special.lgamma))
translation(aten.digamma.default)(_unary(special.polygamma, n=0))
translation(aten.i0.default)(_unary(special.bessel, order=0, scaled=0))
translation(aten.special_i0e.default)(_unary(special.bessel, order=0, scaled=1))


@translation(aten.special_i1.default)
def i1(op: Translator, x: Value, scaled: int = 0) -> Value:
    """At NaN the derivative is 0.5 in PyTorch 2.13, and NaN in later releases."""
    (x,) = op.promote(x)
    y = special.bessel(op, x, order=1, scaled=scaled)
    if math.isnan(eager_slopes(torch.special.i1, 1)[0, NAN_RANK]):
        return y * op.Where(op.IsNaN(x), op.cast_like(math.nan, x), 1)
    return y


translation(aten.special_i1e.default)(functools.partial(i1, scaled=1))


@translation(aten.polygamma.default)
def polygamma(op: Translator, n: int, x: Value) -> Value:
    return special.polygamma(op, *op.promote(x), n=n)


@translation(aten.mvlgamma.default)
def mvlgamma(op: Translator, x: Value, p: int) -> Value:
    (x,) = op.promote(x)
    terms = [special.lgamma(op, x - k / 2) for k in range(p)]
    return functools.reduce(op.Add, terms) + p * (p - 1) * math.log(math.pi) / 4
