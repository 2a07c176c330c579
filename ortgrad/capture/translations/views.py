"""Views that reorder or repeat elements, and the operators that copy views or write into them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from onnx_ir import DataType, Value
from torch import Tensor

from ortgrad.capture.symbolic import Layout
from ortgrad.capture.translator import Translator, aten, decomposition, overloads, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.sizes import Size, maximum
from ortgrad.graph.values import INT64_MAX, rank
from ortgrad.ops.frames import frames
from ortgrad.torch_internals import OpOverload, pytree


def _offsets(op: Translator, sizes: list[Size], strides: list[Size]) -> Value:
    """The offset of each element of a strided tensor from its first element."""
    offsets = op.const(0, DataType.INT64)
    for size, stride in zip(sizes, strides, strict=True):
        offsets = op.Unsqueeze(offsets, [-1]) + op.arange(size) * stride
    return offsets


@translation(aten.diagonal.default)
def diagonal(op: Translator, x: Value, offset: Size, dim1: int, dim2: int) -> Value:
    pair = [dim1 % rank(x), dim2 % rank(x)]
    x = op.Transpose(x, perm=[*(axis for axis in range(rank(x)) if axis not in pair), *pair])
    *batch, height, width = op.sizes(x)
    first = maximum(offset, 0) + maximum(-offset, 0) * width
    offsets = _offsets(op, op.result_sizes[-1:], [width + 1]) + first
    return op.Gather(op.reshape(x, [*batch, height * width]), offsets, axis=len(batch))


@translation(aten.unfold.default)
def unfold(op: Translator, x: Value, dim: int, size: Size, step: Size) -> Value:
    if rank(x) == 0:
        return op.Gather(op.reshape(x, [1]), op.arange(size))
    axis = dim % rank(x)
    count = op.result_sizes[axis]
    if isinstance(size, int) and isinstance(step, int):  # The gradient of Frames needs no scatter.
        windows = frames(op, x, op.value([count], DataType.INT64), axis=axis, size=size, step=step)
    else:
        windows = op.Gather(x, _offsets(op, [count, size], [step, 1]), axis=axis)
    return op.Transpose(windows, perm=[*range(axis + 1), *range(axis + 2, rank(x) + 1), axis + 1])


@decomposition(aten.as_strided.default)
def from_vector(x: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """Reduce to `as_strided` on a vector at offset 0, whose translation needs no layout."""
    if storage_offset is None and x.stride() == (1,):
        return NotImplemented
    ordered = x.permute(Layout.of(x).order())
    start = 0 if storage_offset is None else storage_offset - x.storage_offset()
    if not ordered.is_contiguous() or start < 0:
        raise UnsupportedError("it may read memory that is not its argument's")
    # The new axis gives even a single element a stride of 1.
    return ordered.unsqueeze(-1).view(-1)[start:].as_strided(size, stride)


@translation(aten.as_strided.default)
def as_strided(op: Translator, x: Value, size: list[Size], stride: list[Size], _: None) -> Value:
    # An offset past the end fails the run, which then falls back to PyTorch.
    return op.Gather(x, _offsets(op, size, stride))


def _copy_of(view: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return pytree.tree_map_only(Tensor, torch.clone, view(*args, **kwargs))


for _view in overloads([
    aten.alias, aten.as_strided, aten.detach, aten.diagonal.default, aten.expand,
    aten.narrow.default, aten.permute, aten.select.int, aten.slice.Tensor, aten.split.Tensor,
    aten.split_with_sizes, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.t,
    aten.transpose.int, aten.unbind.int, aten.unfold, aten.unsqueeze,
]):  # fmt: skip
    _name, _, _overload = _view.__name__.partition(".")
    _copy = getattr(getattr(aten, f"{_name}_copy"), _overload)
    decomposition(_copy)(functools.partial(_copy_of, _view))
decomposition(aten.view_copy.default)(functools.partial(_copy_of, aten.reshape.default))


def _scatter_into(view: OpOverload, x: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = x.clone()
    view(result, *args, **kwargs).copy_(source)
    return result


decomposition(aten.diagonal_scatter.default)(
    functools.partial(_scatter_into, aten.diagonal.default)
)
decomposition(aten.select_scatter.default)(functools.partial(_scatter_into, aten.select.int))
decomposition(aten.slice_scatter.default)(functools.partial(_scatter_into, aten.slice.Tensor))


@decomposition(aten.as_strided_scatter.default)
def as_strided_scatter(
    x: Tensor, source: Tensor, size: Any, stride: Any, offset: Any = None
) -> Any:
    start = x.as_strided(size, stride, offset).storage_offset() - x.storage_offset()
    return _scatter_into(aten.as_strided.default, x, source, size, stride, start)


@decomposition(aten.diag_embed.default)
def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    sizes = list(x.shape[:-1])
    for axis in sorted(dim % (x.dim() + 1) for dim in (dim1, dim2)):
        sizes.insert(axis, x.shape[-1] + abs(offset))
    return x.new_zeros(sizes).diagonal_scatter(x, offset, dim1, dim2)


@decomposition(aten.block_diag.default)
def block_diag(tensors: list[Tensor]) -> Tensor:
    blocks = [torch.atleast_2d(x) for x in tensors]
    rows, left, width = [], 0, sum(block.shape[1] for block in blocks)
    for block in blocks:
        rows.append(torch.constant_pad_nd(block, [left, width - left - block.shape[1]]))
        left += block.shape[1]
    return torch.cat(rows)


@translation(aten.roll.default)
def roll(op: Translator, x: Value, shifts: list[Size], dims: list[int]) -> Value:
    if 0 in op.sizes(x):
        return x
    y = x if dims and rank(x) else op.reshape(x, [op.numel(x)])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        cut = -shift % maximum(op.size(y, dim), 1)
        parts = op.Slice(y, [cut], [INT64_MAX], [dim]), op.Slice(y, [0], [cut], [dim])
        y = op.like(op.Concat(*parts, axis=dim), y)
    return op.reshape(y, op.result_sizes)


@decomposition(aten.rot90.default)
def rot90(x: Tensor, k: int = 1, dims: Any = (0, 1)) -> Tensor:
    first, second = dims
    flipped = x.flip([[], [second], [first, second], [first]][k % 4])
    return flipped.transpose(first, second) if k % 2 else flipped
