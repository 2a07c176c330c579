"""Translating PyTorch's random draws to ONNX's random operators, for exported files."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from onnx_ir import DataType, Value

from ortgrad.capture.symbolic import Call
from ortgrad.errors import UnsupportedError
from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import dtype, source
from ortgrad.torch_internals import OpOverload, schema

_BELOW_ONE = 1 - 2**-24  # The largest float32 below 1. Some generators can round up to 1.


class _Noise:
    """Random float32 tensors of one shape. Each node has its own random stream."""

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
        return self.op.Min(self.unit(), _BELOW_ONE)

    def uniform(self, low: Any = 0, high: Any = 1) -> Value:
        return self.below_one() * self.number(high - low) + self.number(low)

    def normal(self, mean: Any = 0, std: Any = 1) -> Value:
        return self._draw("RandomNormal") * self.number(std) + self.number(mean)

    def integers(self, low: Any, high: Any) -> Value:
        """Combine two draws, since one float32 has too few bits for a wide range."""
        op, double = self.op, DataType.DOUBLE
        coarse = op.cast(op.Floor(self.below_one() * 2**20), double)
        share = (coarse + op.cast(self.below_one(), double)) / 2**20
        offset = op.Floor(share * self._number(high - low, double))
        return offset + self._number(low, double)

    def bits(self) -> Value:
        """Random integers for dropout. It only compares them, so low bits need not be random."""
        span = 2 ** dtype(self.like).bitwidth
        return self.op.Floor(self.below_one() * span - span / 2)

    def exponential(self, rate: Any) -> Value:
        inside = self.op.Clip(self.unit(), 2**-126, _BELOW_ONE)
        return self.op.Log(inside) / self.number(-rate)

    def permutation(self) -> Value:
        return self.op.TopK(self.unit(), self.op.shape(self.like), _outputs=2)[1]


_DRAWS: dict[str, Callable[[_Noise, dict[str, Any]], Value]] = {
    "mask_bits": lambda noise, _: noise.bits(),
    "rand": lambda noise, _: noise.uniform(),
    "randn": lambda noise, _: noise.normal(),
    "randperm": lambda noise, _: noise.permutation(),
    "randint": lambda noise, arguments: noise.integers(arguments.get("low", 0), arguments["high"]),
    "uniform": lambda noise, arguments: noise.uniform(arguments["from"], arguments["to"]),
    "normal_functional": lambda noise, arguments: noise.normal(arguments["mean"], arguments["std"]),
    "log_normal": lambda noise, arguments: noise.op.Exp(
        noise.normal(arguments["mean"], arguments["std"])
    ),
    "exponential": lambda noise, arguments: noise.exponential(arguments["lambd"]),
    "bernoulli": lambda noise, arguments: noise.op.Less(
        noise.below_one(), noise.number(arguments["p"])
    ),
}


@formula
def draw(op: Builder, call: Call, like: Value, number: Callable[[Any, DataType], Value]) -> Value:
    """Replace the input `like`, which PyTorch would fill by `call`, with random operators.

    `number` converts a scalar argument, which may be symbolic, to a value.
    """
    name, arguments = call.func.__name__.split(".")[0], dict(call.kwargs)
    if isinstance(call.func, OpOverload):
        arguments |= zip((a.name for a in schema(call.func).arguments), call.args, strict=False)
    rule = _DRAWS.get(name.removesuffix("_like"))
    if rule is None or any(isinstance(x, torch.Tensor) for x in arguments.values()):
        where = source(next(iter(like.consumers())))
        raise UnsupportedError(f"ONNX has no random operator for {name}", where)
    return op.cast(rule(_Noise(op, like, number), arguments), dtype(like))
