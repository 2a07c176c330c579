"""Views, copies and concatenation. The translations take each result's shape from PyTorch."""

from __future__ import annotations

import functools
from typing import Any

from onnx_ir import Value

from ortgrad.capture.torchlib import adopt
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import INT64_MAX, is_float, rank
from ortgrad.ops.routing import straight_through
from ortgrad.torch_internals import stock_decomposition

adopt(aten.t, aten.tril, aten.triu)


@translation(aten.alias, aten.detach, aten.clone, aten._to_copy, aten.lift_fresh_copy)
def identity(op: Translator, x: Value) -> Value:
    return x


@translation(
    aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.unsqueeze, aten.squeeze.default,
    aten.squeeze.dim, aten.squeeze.dims,
)  # fmt: skip
def view(op: Translator, x: Value, *_: Any) -> Value:
    return op.reshape(x, op.result_sizes)


@translation(aten.expand.default)
def expand(op: Translator, x: Value, *_: Any, implicit: bool = False) -> Value:
    if x.shape == op.dims_of(op.result):
        return x
    return op.Expand(x, op.result_sizes)


@translation(aten.permute.default)
def permute(op: Translator, x: Value, dims: list[int]) -> Value:
    return op.Transpose(x, perm=[dim % rank(x) for dim in dims]) if dims else x


@translation(aten.transpose.int)
def transpose(op: Translator, x: Value, a: int, b: int) -> Value:
    perm = list(range(rank(x)))
    if perm:
        perm[a], perm[b] = perm[b], perm[a]
    return permute(op, x, perm)


@translation(aten.slice.Tensor)
def slice_(
    op: Translator, x: Value, dim: int, start: Size | None, end: Size | None, step: Size
) -> Value:
    if x.shape == op.dims_of(op.result):
        return x
    start, end = 0 if start is None else start, INT64_MAX if end is None else end
    return op.Slice(x, [start], [end], [dim], [step])


@translation(aten.select.int)
def select(op: Translator, x: Value, dim: int, index: Size) -> Value:
    return op.Gather(x, op.value(index), axis=dim % rank(x))


@translation(
    aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
)  # fmt: skip
def split(op: Translator, x: Value, _: Any, dim: int) -> Any:
    sizes = [op.size_of(part.shape[dim]) for part in op.results]
    return op.Split(x, sizes, axis=dim, _outputs=len(sizes))


@translation(aten.unbind.int)
def unbind(op: Translator, x: Value, dim: int) -> Any:
    count = len(op.results)
    parts = op.Split(x, [1] * count, axis=dim, _outputs=count) if count > 1 else [x] * count
    return [op.reshape(part, op.result_sizes) for part in parts]


@translation(aten.cat.default)
def cat(op: Translator, tensors: list[Value], dim: int) -> Value:
    # PyTorch allows an empty 1-D tensor among tensors of any rank.
    parts = [x for x in tensors if rank(x) == len(op.result.shape)]
    y = op.Concat(*(op.cast(x, op.result_dtype) for x in parts), axis=dim % rank(parts[0]))
    return functools.reduce(lambda y, x: with_zero_gradient(op, y, x), set(tensors) - set(parts), y)


@translation(aten.stack.default)
def stack(op: Translator, tensors: list[Value], dim: int) -> Value:
    return cat(op, [op.Unsqueeze(x, [dim]) for x in tensors], dim)


@translation(aten.repeat.default)
def repeat(op: Translator, x: Value, counts: list[Size]) -> Value:
    if not counts:
        return x
    return op.Tile(op.reshape(x, [1] * (len(counts) - rank(x)) + op.sizes(x)), counts)


@translation(aten.flip.default)
def flip(op: Translator, x: Value, dims: list[int]) -> Value:
    count = len(dims) * bool(rank(x))
    return op.Slice(x, [-1] * count, [-INT64_MAX] * count, dims, [-1] * count) if count else x


def with_zero_gradient(op: Translator, new: Value, old: Value) -> Value:
    """`new`, but `old` gets a gradient of zeros rather than None, as an overwritten tensor does."""
    if not (is_float(new) and is_float(old)):
        return new
    # Sign's gradient is zero, and this value is never computed.
    link = op.Sign(op.ReduceSum(op.cast_like(old, new), keepdims=0))
    return straight_through(op, new, new + link)


@translation(aten.copy.default)
def copy(op: Translator, x: Value, source: Value, non_blocking: bool) -> Value:
    # The cast comes last, so that the gradient is summed in the source's type, as in eager.
    return with_zero_gradient(op, op.cast_like(expand(op, source), x), x)


@translation(aten.fill.Scalar, aten.fill.Tensor, aten.zero.default)
def fill(op: Translator, x: Value, value: Any = 0) -> Value:
    return copy(op, x, op.cast_like(value, x), False)


for _func in (aten.pixel_shuffle, aten.pixel_unshuffle, aten.channel_shuffle):
    decomposition(_func.default)(stock_decomposition(_func.default))
