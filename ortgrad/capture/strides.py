"""Results whose fake kernels lay them out otherwise than eager's do. Eager is asked instead."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ortgrad import torch_internals as internals
from ortgrad.capture.modes import outside_capture
from ortgrad.capture.translator import aten
from ortgrad.torch_internals import OpOverload, pytree

_NAMES = """
    _batch_norm_no_update _batch_norm_with_update _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training batch_norm
    binary_cross_entropy cat channel_shuffle copysign floor_divide heaviside ldexp logaddexp
    logaddexp2 logical_and logical_or logical_xor max_unpool2d max_unpool3d native_batch_norm
    native_dropout_backward nll_loss2d_forward normal reflection_pad2d reflection_pad3d
    replication_pad2d replication_pad3d roll special_xlog1py xlogy
"""
_MISLAID = {
    *(getattr(aten, name) for name in _NAMES.split() if hasattr(aten, name)),
    aten.div.Tensor_mode,
}


def correct_strides(undo: contextlib.ExitStack) -> None:
    """Have fake tensors follow eager, until `undo` closes."""
    undo.enter_context(internals.around_fake_kernels(_dispatch))


def _dispatch(stock: Callable[[], Any], mode: Any, func: OpOverload, args: Any, kwargs: Any) -> Any:
    if func not in _MISLAID and getattr(func, "overloadpacket", None) not in _MISLAID:
        return stock()
    given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    result = stock()
    if any(a.is_out for a in internals.schema(func).arguments):
        return result
    if any(x.layout != torch.strided for x in given) or all(map(_is_plain, given)):
        return result
    first, *rest = result if isinstance(result, tuple) else (result,)
    order = outside_capture(functools.partial(_eager_order, func, args, kwargs))
    if order is None or len(order) != first.dim() or _follows(first, order):
        return result
    with mode:
        first = torch.empty_permuted(first.shape, order, dtype=first.dtype, device=first.device)
    return (first, *rest) if isinstance(result, tuple) else first


def _hints(sizes: Any) -> list[int]:
    return [internals.size_hint(size) for size in sizes]


def _follows(x: Tensor, order: list[int]) -> bool:
    """Whether the strides fall in this order of the axes."""
    sizes, strides = _hints(x.shape), _hints(x.stride())
    steps = [strides[axis] for axis in order if sizes[axis] > 1]
    return steps == sorted(steps, reverse=True)


def _is_plain(x: Tensor) -> bool:
    return _follows(x, list(range(x.dim())))


def real(fill: int | None, x: Any) -> Any:
    """An argument for eager, with the sizes of the call that is being captured."""
    if not isinstance(x, Tensor):
        return internals.size_hint(x) if isinstance(x, torch.SymInt | torch.SymFloat) else x
    made = torch.empty_strided(_hints(x.shape), _hints(x.stride()), dtype=x.dtype, device=x.device)
    return made if fill is None else made.fill_(fill)


def _eager_order(func: OpOverload, args: Any, kwargs: Any) -> list[int] | None:
    """The axes of eager's first result, from the outermost in memory."""
    for fill in (1, 0):  # A divisor must not be 0, and an index may have to be.
        given, named = pytree.tree_map(functools.partial(real, fill), (args, kwargs))
        if func.overloadpacket is aten.normal:  # The user's generator must not move.
            device = next(x.device for x in given if isinstance(x, Tensor))
            named["generator"] = torch.Generator(device)
        with contextlib.suppress(RuntimeError, IndexError):
            y = pytree.tree_leaves(func(*given, **named))[0]
            return sorted(range(y.dim()), key=lambda axis: (-y.stride(axis), -y.shape[axis]))
    return None
