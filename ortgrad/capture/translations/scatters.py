"""Writing by index or by mask, with or without a reduction."""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx_ir import Value
from torch import Tensor

from ortgrad.capture.translations.indexing import scatter, scatter_operands
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.graph.values import is_float
from ortgrad.ops.routing import straight_through
from ortgrad.torch_internals import stock_decomposition


@translation(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_with(
    op: Translator, x: Value, dim: int, index: Value, source: Any, reduce: str
) -> Value:
    return scatter(op, x, dim, index, source, "add" if reduce == "add" else "mul")


class _Targets:
    """The elements that an index tensor selects along one axis."""

    def __init__(self, op: Translator, index: Value, axis: int) -> None:
        self.op, self.index, self.axis = op, index, axis

    def put(self, into: Value, updates: Any, reduction: str = "none") -> Value:
        op, index = self.op, self.index
        updates = op.expand_like(op.cast_like(updates, into), index)
        return op.ScatterElements(into, index, updates, axis=self.axis, reduction=reduction)

    def take(self, x: Value) -> Value:
        return self.op.GatherElements(x, self.index, axis=self.axis)


@translation(aten.scatter_reduce.two)
def scatter_reduce(
    op: Translator, x: Value, dim: int, index: Value, source: Value, how: str, include_self: bool
) -> Value:
    x, source = op.promote(x, source)
    x, index, source = scatter_operands(op, x, index, source)
    targets = _Targets(op, index, dim)
    if how.endswith(("max", "min")):
        y = _extreme(op, targets, x, source, how[-3:], include_self)
    else:
        start = x if include_self else targets.put(x, int(how == "prod"))
        y = targets.put(start, source, "mul" if how == "prod" else "add")
    if how == "mean":
        count = targets.put(op.zeros_like(x), 1, "add")
        count = count + 1 if include_self else op.Max(count, 1)
        y = (y if is_float(y) else y - op.Mod(y, count)) / count
    return op.reshape(y, op.result_sizes)


def _extreme(
    op: Translator, targets: _Targets, x: Value, source: Value, kind: str, include_self: bool
) -> Value:
    """Ties split the gradient. PyTorch counts `x` among the ties even without `include_self`."""
    start = x if include_self else targets.put(x, source)
    y = targets.put(start, source, kind)
    if not is_float(x):
        return y
    start_nan, source_nan = (op.cast_like(op.IsNaN(v), x) for v in (start, source))
    # ScatterElements in ONNX Runtime 1.22 and 1.32 lets a later number replace a NaN.
    y = op.Where(op.Greater(targets.put(start_nan, source_nan, "add"), 0), math.nan, y)
    x_wins, source_wins = (
        op.cast_like(op.Equal(*pair), x) for pair in ((x, y), (source, targets.take(y)))
    )
    kept = (x if include_self else targets.put(x, 0)) * x_wins
    total = targets.put(kept, source * source_wins, "add")
    return straight_through(op, y, total / targets.put(x_wins, source_wins, "add"))


def _slices(x: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[Any, ...]:
    """Convert the arguments of an `index_*` operator to those of a scatter."""
    x, source = torch.atleast_1d(x, source)
    sizes = [1] * x.dim()
    sizes[dim] = index.numel()
    return x, dim, index.long().reshape(sizes).expand(source.shape), source


@decomposition(aten.index_copy.default)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return torch.scatter(*_slices(x, dim, index, source)).reshape(x.shape)


@decomposition(aten.index_reduce.default)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, *how: Any, **kwargs: Any
) -> Any:
    return aten.scatter_reduce.two(*_slices(x, dim, index, source), *how, **kwargs).reshape(x.shape)


@decomposition(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """Fill through a mask, so that a repeated index adds to the value's gradient only once."""
    sizes = [size if axis == dim % x.dim() else 1 for axis, size in enumerate(x.shape)]
    mask = x.new_zeros(math.prod(sizes), dtype=torch.bool)
    return x.masked_fill(mask.index_put([index], mask.new_ones(())).reshape(sizes), value)


@decomposition(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).reshape(x.shape)


@decomposition(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    positions = mask.flatten().cumsum(0).reshape(x.shape)
    return torch.where(mask, torch.cat([source.new_zeros(1), source.flatten()]).take(positions), x)


decomposition(aten._unsafe_index_put.default)(aten.index_put.default)
for _func in (aten._unsafe_masked_index, aten._unsafe_masked_index_put_accumulate):
    decomposition(_func.default)(stock_decomposition(_func.default))
