"""PyTorch's random draws as ONNX's random operators, for a file that has no PyTorch to ask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from onnx_ir import DataType, Value

from ortgrad.capture.symbolic import Call
from ortgrad.errors import UnsupportedError
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import dtype, source
from ortgrad.torch_internals import OpOverload, schema

_ONE = 1 - 2**-24  # Some generators round up to 1.


class _Noise:
    """Float32 draws of one shape. Each node has a stream of its own."""

    def __init__(self, op: Builder, like: Value, number: Callable[[Any, DataType], Value]) -> None:
        self.op, self.like, self._number = op, like, number

    def _draw(self, op_type: str) -> Value:
        op, shape = self.op, self.like.shape
        if shape is not None and shape.is_static() and len(shape):
            return op.emit(op_type, shape=list(shape.numpy()))
        blank = op.full(op.shape(self.like), 0, DataType.FLOAT)
        return op.like(op.emit(f"{op_type}Like", blank), self.like)

    def number(self, x: Any) -> Value:
        return self._number(x, DataType.FLOAT)

    def unit(self) -> Value:
        return self._draw("RandomUniform")

    def below_one(self) -> Value:
        return self.op.Min(self.unit(), _ONE)

    def uniform(self, low: Any = 0, high: Any = 1) -> Value:
        return self.op.Add(self.op.Mul(self.below_one(), self.number(high - low)), self.number(low))

    def normal(self, mean: Any = 0, std: Any = 1) -> Value:
        noise = self._draw("RandomNormal")
        return self.op.Add(self.op.Mul(noise, self.number(std)), self.number(mean))

    def integers(self, low: Any, high: Any) -> Value:
        """Two draws, since one has too few bits for a wide range."""
        op, double = self.op, DataType.DOUBLE
        coarse = op.cast(op.Floor(op.Mul(self.below_one(), 2**20)), double)
        share = op.Div(op.Add(coarse, op.cast(self.below_one(), double)), 2**20)
        offset = op.Floor(op.Mul(share, self._number(high - low, double)))
        return op.Add(offset, self._number(low, double))

    def bits(self) -> Value:
        """Dropout's integers. It only compares them, so the lowest need not be random."""
        span = 2 ** dtype(self.like).bitwidth
        return self.op.Floor(self.op.Sub(self.op.Mul(self.below_one(), span), span / 2))

    def exponential(self, rate: Any) -> Value:
        inside = self.op.Clip(self.unit(), 2**-126, _ONE)
        return self.op.Div(self.op.Log(inside), self.number(-rate))

    def permutation(self) -> Value:
        return self.op.TopK(self.unit(), self.op.shape(self.like), _outputs=2)[1]


_DRAWS: dict[str, Callable[[_Noise, dict[str, Any]], Value]] = {
    "mask_bits": lambda noise, _: noise.bits(),
    "rand": lambda noise, _: noise.uniform(),
    "randn": lambda noise, _: noise.normal(),
    "randperm": lambda noise, _: noise.permutation(),
    "randint": lambda noise, given: noise.integers(given.get("low", 0), given["high"]),
    "uniform": lambda noise, given: noise.uniform(given["from"], given["to"]),
    "normal_functional": lambda noise, given: noise.normal(given["mean"], given["std"]),
    "log_normal": lambda noise, given: noise.op.Exp(noise.normal(given["mean"], given["std"])),
    "exponential": lambda noise, given: noise.exponential(given["lambd"]),
    "bernoulli": lambda noise, given: noise.op.Less(noise.below_one(), noise.number(given["p"])),
}


def draw(op: Builder, call: Call, like: Value, number: Callable[[Any, DataType], Value]) -> Value:
    """What `call` would draw for the input `like`. `number` computes its scalar arguments."""
    name, given = call.func.__name__.split(".")[0], dict(call.kwargs)
    if isinstance(call.func, OpOverload):
        given |= zip((a.name for a in schema(call.func).arguments), call.args, strict=False)
    rule = _DRAWS.get(name.removesuffix("_like"))
    if rule is None or any(isinstance(x, torch.Tensor) for x in given.values()):
        where = source(next(iter(like.consumers())))
        raise UnsupportedError(f"ONNX has no random operator for {name}", where)
    return op.cast(rule(_Noise(op, like, number), given), dtype(like))
