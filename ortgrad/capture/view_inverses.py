"""The inverses of view operators, which write an edited view back into its base tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx_ir import DataType, Value

from ortgrad.capture.translator import Translator, aten
from ortgrad.graph.sizes import Size, maximum, minimum
from ortgrad.graph.values import rank
from ortgrad.ops.complex_pairs import conjugate, pair, unpair
from ortgrad.ops.slices import insert
from ortgrad.torch_internals import OpOverload

# Takes the old base, the view's new value and the view's arguments. Returns the new base.
Inverse = Callable[..., Value]


def _reshaped(op: Translator, old: Value, new: Value, *_: Any) -> Value:
    return op.reshape_like(new, old)


def _permuted(op: Translator, old: Value, new: Value, dims: list[int]) -> Value:
    order = sorted(range(len(dims)), key=lambda axis: dims[axis] % len(dims))
    return op.like(op.Transpose(new, perm=order), old) if dims else new


def _transposed(op: Translator, old: Value, new: Value, a: int = 0, b: int = -1) -> Value:
    order = list(range(rank(old)))
    if order:
        order[a], order[b] = order[b], order[a]
    return _permuted(op, old, new, order)


def _inserted(op: Translator, old: Value, new: Value, axis: int, start: Size) -> Value:
    return insert(op, old, new, op.value([start], DataType.INT64), axis=axis)


def _sliced(op: Translator, old: Value, new: Value, dim: int = 0, start: Any = 0, *_: Any) -> Value:
    size = op.size(old, dim)
    first = 0 if not start else minimum(start, size) if start > 0 else maximum(size + start, 0)
    return _inserted(op, old, new, dim % rank(old), first)


def _selected(op: Translator, old: Value, new: Value, dim: int, index: int) -> Value:
    first = index if index >= 0 else op.size(old, dim) + index
    return _inserted(op, old, op.Unsqueeze(new, [dim % rank(old)]), dim % rank(old), first)


# These also apply to the real and imaginary parts of a complex tensor separately.
_INVERSES: dict[OpOverload, Inverse] = {
    **dict.fromkeys((
        aten.view.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims,
        aten.unsqueeze.default, aten.alias.default, aten.detach.default, aten.lift_fresh.default,
    ), _reshaped),
    aten.permute.default: _permuted,
    aten.transpose.int: _transposed,
    aten.t.default: _transposed,
    aten.slice.Tensor: _sliced,
    aten.select.int: _selected,
}  # fmt: skip
# These take a complex tensor whole, as a pair of reals.
ON_PAIRS: dict[OpOverload, Inverse] = {
    aten.view_as_real.default: lambda op, old, new: new,
    aten.view_as_complex.default: lambda op, old, new: new,
    aten.real.default: lambda op, old, new: pair(op, new, unpair(op, old)[1]),
    aten.imag.default: lambda op, old, new: pair(op, unpair(op, old)[0], new),
    aten._conj.default: lambda op, old, new: conjugate(op, new),
}


def inverse_of(func: OpOverload, args: tuple[Any, ...]) -> Inverse | None:
    """The inverse of a view operator, or None if only a scatter can undo it."""
    if func is aten.slice.Tensor:
        start, step = args[1] if len(args) > 1 else None, args[3] if len(args) > 3 else 1
        if not (isinstance(start, int | None) and isinstance(step, int) and step == 1):
            return None
    if func is aten.select.int and not isinstance(args[1], int):
        return None
    return _INVERSES.get(func) or ON_PAIRS.get(func)
