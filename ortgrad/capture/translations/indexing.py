"""Reading and writing elements by index."""

from __future__ import annotations

from typing import Any

import torch
from onnx_ir import DataType, Value

from ortgrad.capture.data_sizes import counted_nonzero, is_mask
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.sizes import Size, product
from ortgrad.graph.values import dims, inputs, produced_by, rank
from ortgrad.ops.indexing import expand_along, in_range
from ortgrad.torch_internals import is_unbacked

_OUT_OF_RANGE = 2**62


def nonnegative(op: Translator, indices: Value) -> Value:
    """Map negative indices far out of range, so that the run fails where PyTorch would raise.

    ONNX would count them from the end.
    """
    if repeated := produced_by(indices, "Expand"):
        # Keep the Expand last, since the kernels for whole rows match on it.
        return op.like(
            op.Expand(nonnegative(op, inputs(repeated)[0]), inputs(repeated)[1]), indices
        )
    return op.Mod(op.cast(indices, DataType.INT64), _OUT_OF_RANGE)


def _at_least_1d(op: Translator, x: Value) -> Value:
    return x if rank(x) else op.reshape(x, [1])


def _positions(op: Translator, index: Value, x: Value) -> Value:
    """The index for GatherElements or ScatterElements. PyTorch allows an empty one any shape."""
    if 0 in dims(index):
        return op.reshape(index, [0] * max(rank(x), 1))
    return _at_least_1d(op, nonnegative(op, index))


@translation(aten.index_select.default)
def index_select(op: Translator, x: Value, dim: int, index: Value) -> Value:
    y = op.Gather(
        _at_least_1d(op, x), _at_least_1d(op, nonnegative(op, index)), axis=dim % max(rank(x), 1)
    )
    return op.reshape(y, op.result_sizes)


@translation(aten.gather.default)
def gather(op: Translator, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value:
    if sparse_grad:
        raise UnsupportedError("ortgrad has no sparse gradients")
    y = op.GatherElements(_at_least_1d(op, x), _positions(op, index, x), axis=dim)
    return op.reshape(y, op.result_sizes)


@decomposition(aten.take.default)
def take(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return aten.index.Tensor(x.flatten(), [index])


@decomposition(aten.repeat_interleave.Tensor)
def repeated_positions(counts: torch.Tensor, output_size: Any = None) -> Any:
    if output_size is None:
        return NotImplemented
    ends = counts.cumsum(0)
    # A negative count becomes an index out of range, so that the run fails as eager does.
    positions = torch.where(counts < 0, -1, ends)
    marks = ends.new_zeros(output_size + 1).scatter_add(0, positions, torch.ones_like(ends))
    return marks[:-1].cumsum(0)


def scatter_operands(op: Translator, x: Value, index: Value, source: Any) -> list[Value]:
    """The three inputs of a ScatterElements."""
    x, index = _at_least_1d(op, x), _positions(op, index, x)
    if not (isinstance(source, Value) and rank(source)):
        return [x, index, op.expand_like(op.cast_like(source, x), index)]
    if source.shape != index.shape:  # PyTorch takes a source larger than the index.
        source = op.like(op.Slice(source, [0] * rank(index), op.sizes(index)), index)
    return [x, index, source]


def scatter(op: Translator, x: Value, dim: int, index: Value, source: Any, reduction: str) -> Value:
    y = op.ScatterElements(*scatter_operands(op, x, index, source), axis=dim, reduction=reduction)
    return op.reshape(y, op.result_sizes)


@translation(aten.scatter.src, aten.scatter.value)
def scatter_over(op: Translator, x: Value, dim: int, index: Value, source: Any) -> Value:
    return scatter(op, x, dim, index, source, "none")


@translation(aten.scatter_add.default)
def scatter_add(op: Translator, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(op, x, dim, index, source, "add")


@translation(aten.index_add.default)
def index_add(op: Translator, x: Value, dim: int, index: Value, source: Value, alpha: Any) -> Value:
    source = _at_least_1d(op, source) * alpha
    index = expand_along(op, _at_least_1d(op, index), source, dim % rank(source))
    return scatter(op, x, dim, index, source, "add")


class _Rows:
    """Advanced indexing as a row lookup, in a table whose first axis merges the indexed axes."""

    def __init__(self, op: Translator, x: Value, indices: list[Value | None]) -> None:
        indexed = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (DataType.BOOL, DataType.UINT8) for index in indexed.values()):
            raise UnsupportedError("the number of elements that a mask selects depends on the data")
        sizes = op.sizes(x)
        self.perm = [*indexed, *(axis for axis in range(rank(x)) if axis not in indexed)]
        self.rest: list[Size] = [sizes[axis] for axis in self.perm[len(indexed) :]]
        self.sizes = [sizes[axis] for axis in self.perm]
        height = product([sizes[axis] for axis in indexed])
        self.table = op.reshape(op.Transpose(x, perm=self.perm), [height, *self.rest])
        self.indices = op.const(0, DataType.INT64)
        for axis, raw in indexed.items():
            index = op.cast(raw, DataType.INT64)
            index = op.Where(op.Less(index, 0), index + sizes[axis], index)
            valid = in_range(op, index, sizes[axis])
            # An invalid index points past the last row, so that the run fails.
            index = op.Where(valid, index, height)
            self.indices = self.indices * sizes[axis] + index
        # Adjacent indexed axes keep their place in the result.
        first, count = min(indexed), rank(self.indices)
        before = first if max(indexed) - first + 1 == len(indexed) else 0
        tail = range(count + before, count + len(self.rest))
        self.result_perm = [*range(count, count + before), *range(count), *tail]


def _inverse(perm: list[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


@translation(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(op: Translator, x: Value, indices: list[Value | None]) -> Value:
    rows = _Rows(op, x, indices)
    taken = op.Gather(rows.table, rows.indices)
    return op.Transpose(taken, perm=rows.result_perm) if rows.result_perm else taken


@decomposition(aten.index_put.default)
def put_by_mask(
    x: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool = False
) -> Any:
    """`x[mask] = number` becomes `where`, which needs no count of the selected elements."""
    *skipped, mask = indices
    if mask is None or mask.dtype != torch.bool or any(entry is not None for entry in skipped):
        return _put_counted(x, indices, values, accumulate)
    trailing = x.dim() - len(skipped) - mask.dim()
    if values.dim() > trailing and any(
        map(_may_not_be_one, values.shape[: values.dim() - trailing])
    ):
        if not (mask.dim() and _may_not_be_one(count := values.shape[-1 - trailing])):
            return NotImplemented
        positions = counted_nonzero(mask, count).unbind(1)
        return aten.index_put.default(x, [*skipped, *positions], values, accumulate)
    values = values.reshape(values.shape[max(values.dim() - trailing, 0) :]).to(x.device)
    mask = mask.reshape(*mask.shape, *[1] * trailing)
    return torch.where(mask, x + values if accumulate else values, x)


def _may_not_be_one(size: Any) -> bool:
    """Whether a size may be other than 1, in which case its axis does not broadcast."""
    return is_unbacked(size) or size != 1


def _put_counted(x: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool) -> Any:
    """A mask used together with an index tensor selects as many elements as that tensor has."""
    others = [i for i in indices if i is not None and not is_mask(i) and i.dim()]
    counts = [i.shape[-1] for i in others if _may_not_be_one(i.shape[-1])]
    if not counts or sum(map(is_mask, indices)) != 1:
        return NotImplemented
    parts = (counted_nonzero(i, counts[0]).unbind(1) if is_mask(i) else [i] for i in indices)
    return aten.index_put.default(x, [i for part in parts for i in part], values, accumulate)


@translation(torch.ops.ortgrad.nonzero.default)
def nonzero(op: Translator, x: Value, count: Size) -> Value:
    """`nonzero` with a known count. The Reshape fails the run if the count is wrong."""
    coordinates = op.NonZero(op.cast(_at_least_1d(op, x), DataType.BOOL))
    positions = op.Transpose(op.reshape(coordinates, [max(rank(x), 1), count]), perm=[1, 0])
    return positions if rank(x) else op.full([count, 0], 0, DataType.INT64)


@translation(aten.index_put.default)
def index_put(
    op: Translator, x: Value, indices: list[Value | None], values: Value, accumulate: bool
) -> Value:
    rows = _Rows(op, x, indices)
    sizes = [*op.sizes(rows.indices), *rows.rest]
    values = op.reshape(values, op.sizes(values)[max(rank(values) - len(sizes), 0) :])
    if sizes:
        values = op.Expand(values, [sizes[axis] for axis in rows.result_perm])
        values = op.Transpose(values, perm=_inverse(rows.result_perm))
    count = op.numel(rows.indices)
    updates = op.reshape(op.cast_like(values, x), [count, *rows.rest])
    positions = expand_along(op, op.reshape(rows.indices, [count]), updates, 0)
    table = op.ScatterElements(
        rows.table, positions, updates, reduction="add" if accumulate else "none"
    )
    return op.Transpose(op.reshape(table, rows.sizes), perm=_inverse(rows.perm))
