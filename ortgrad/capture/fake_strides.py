"""Correcting the strides of fake results that differ from eager's, by running eager's kernel."""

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
_WRONG_STRIDES = {
    *(getattr(aten, name) for name in _NAMES.split() if hasattr(aten, name)),
    aten.div.Tensor_mode,
}


def correct_strides(undo: contextlib.ExitStack) -> None:
    """Give fake results eager's strides, until `undo` closes."""
    undo.enter_context(internals.around_fake_kernels(_dispatch))


def _dispatch(
    original: Callable[[], Any], mode: Any, func: OpOverload, args: Any, kwargs: Any
) -> Any:
    if func not in _WRONG_STRIDES and getattr(func, "overloadpacket", None) not in _WRONG_STRIDES:
        return original()
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    result = original()
    if any(a.is_out for a in internals.schema(func).arguments):
        return result
    if any(x.layout != torch.strided for x in tensors) or all(map(_is_row_major, tensors)):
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
    """Whether the strides decrease along this order of the axes."""
    sizes, strides = _hints(x.shape), _hints(x.stride())
    steps = [strides[axis] for axis in order if sizes[axis] > 1]
    return steps == sorted(steps, reverse=True)


def _is_row_major(x: Tensor) -> bool:
    return _follows(x, list(range(x.dim())))


def real(fill: int | None, x: Any) -> Any:
    """A real argument for a fake one, with the sizes of the call that is being captured."""
    if not isinstance(x, Tensor):
        return internals.size_hint(x) if isinstance(x, torch.SymInt | torch.SymFloat) else x
    tensor = torch.empty_strided(
        _hints(x.shape), _hints(x.stride()), dtype=x.dtype, device=x.device
    )
    return tensor if fill is None else tensor.fill_(fill)


def _eager_order(func: OpOverload, args: Any, kwargs: Any) -> list[int] | None:
    """The axes of eager's first result, from the outermost in memory."""
    for fill in (1, 0):  # A divisor must not be 0, and an index may have to be.
        real_args, real_kwargs = pytree.tree_map(functools.partial(real, fill), (args, kwargs))
        if func.overloadpacket is aten.normal:  # The user's generator must not advance.
            device = next(x.device for x in real_args if isinstance(x, Tensor))
            real_kwargs["generator"] = torch.Generator(device)
        with contextlib.suppress(RuntimeError, IndexError):
            y = pytree.tree_leaves(func(*real_args, **real_kwargs))[0]
            return sorted(range(y.dim()), key=lambda axis: (-y.stride(axis), -y.shape[axis]))
    return None
