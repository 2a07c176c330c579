"""Convolutions and pools."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from onnx_ir import Value

from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.values import rank


def per_axis(values: list[int], count: int) -> list[int]:
    if not all(isinstance(value, int) for value in values):
        raise UnsupportedError("its window changes with the size of its input")
    return values * count if len(values) == 1 else values


@translation(aten.convolution.default)
def convolution(
    op: Translator,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Value:
    count = rank(x) - 2
    settings = {
        "strides": per_axis(stride, count),
        "pads": per_axis(padding, count) * 2,
        "dilations": per_axis(dilation, count),
        "group": groups,
    }
    if transposed:
        extra = per_axis(output_padding, count)
        return op.ConvTranspose(x, weight, bias, output_padding=extra, **settings)
    return op.Conv(x, weight, bias, **settings)


def _pool(
    count: int, function: Callable[..., Value], op: Translator, x: Value, *args: Any
) -> Value:
    """Apply a pool over `count` axes, to an input that may have no batch axis."""
    batched = x if rank(x) == count + 2 else op.Unsqueeze(x, [0])
    kernel, stride, padding, *rest = args
    settings = {
        "kernel_shape": per_axis(kernel, count),
        "strides": per_axis(stride or kernel, count),
        "pads": per_axis(padding, count) * 2,
    }
    y = function(op, batched, settings, *rest)
    return y if batched is x else op.Squeeze(y, [0])


def _max_pool(op: Translator, x: Value, window: Any, dilation: list[int], ceil: bool) -> Value:
    return op.MaxPool(x, dilations=per_axis(dilation, rank(x) - 2), ceil_mode=ceil, **window)


def _average_pool(
    op: Translator, x: Value, window: Any, ceil: bool, with_pads: bool, divisor: Any = None
) -> Value:
    if divisor is not None:
        raise UnsupportedError("divisor_override has no translation")
    return op.AveragePool(x, ceil_mode=ceil, count_include_pad=with_pads, **window)


for _count in (1, 2, 3):
    translation(getattr(aten, f"max_pool{_count}d"))(functools.partial(_pool, _count, _max_pool))
    translation(getattr(aten, f"avg_pool{_count}d"))(
        functools.partial(_pool, _count, _average_pool)
    )


@translation(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average_pool(op: Translator, x: Value, sizes: list[Any]) -> Value:
    """Each axis in turn is a product with the matrix that averages its windows."""
    for axis, size in enumerate(sizes, rank(x) - len(sizes)):
        length = op.size(x, axis)
        places = op.Unsqueeze(op.arange(length), [1])
        starts = op.Div(op.Mul(op.arange(size), length), size)
        ends = op.Div(op.Add(op.Mul(op.arange(size), length), length + size - 1), size)
        inside = op.And(op.GreaterOrEqual(places, starts), op.Less(places, ends))
        matrix = op.Div(op.cast_like(inside, x), op.cast_like(op.Sub(ends, starts), x))
        perm = list(range(rank(x)))
        perm[axis], perm[-1] = perm[-1], perm[axis]
        x = op.Transpose(op.MatMul(op.Transpose(x, perm=perm), matrix), perm=perm)
    return x
