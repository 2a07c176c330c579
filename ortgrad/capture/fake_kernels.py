"""Fake kernels for valid calls that PyTorch's fake kernels refuse or get wrong."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ortgrad import torch_internals as internals
from ortgrad.capture.fake_strides import real
from ortgrad.capture.modes import outside_capture
from ortgrad.capture.translator import aten

_MISMATCH = "matrix batch sizes have to match"


def supply_fake_kernels(undo: contextlib.ExitStack) -> None:
    """Use these kernels until `undo` closes."""
    undo.enter_context(internals.around_fake_kernels(_dispatch))


def _dispatch(original: Callable[[], Any], mode: Any, func: Any, args: Any, kwargs: Any) -> Any:
    if kwargs.get("generator") is not None and func.namespace == "aten":
        # Many fake kernels refuse a generator, or a symbolic size together with one. The generator
        # does not affect the result's shape, so it is dropped.
        operator = func.overloadpacket if "generator" in func.name() else func
        with mode:
            return operator(*args, **{key: x for key, x in kwargs.items() if key != "generator"})
    if func not in _KERNELS:
        return original()
    with mode:
        return _KERNELS[func](*args, **kwargs)


def _grouped_mm(a: Tensor, b: Tensor, offs: Any = None, *rest: Any) -> Tensor:
    """PyTorch 2.13's fake kernel takes only bfloat16, and omits eager's 16-byte row padding."""
    if offs is not None and offs.dim() == 1 and a.dim() != b.dim():
        count = (a if a.dim() == 3 else b).shape[0]
        if internals.is_unbacked(offs.shape[0]):  # As after `bincount`. Each call checks it.
            internals.assert_in_graph(offs.shape[0] == count, lambda: _MISMATCH)
            offs = offs.new_empty(count)

    def raise_as_eager() -> None:
        """Run eager for its checks. Every group is empty, so the weights are never read."""
        aten._grouped_mm(real(None, a), real(None, b), *(real(0, x) for x in (offs, *rest)))

    outside_capture(raise_as_eager)
    groups = [(b if offs is None else offs).shape[0]] if a.dim() == b.dim() else []
    rows, columns, unit = a.shape[-2], b.shape[-1], 16 // a.element_size()
    step = (columns + unit - 1) // unit * unit
    return a.new_empty_strided([*groups, rows, columns], [*[rows * step] * len(groups), step, 1])


def _fake_quantize(func: Any, x: Tensor, *rest: Any) -> Any:
    """PyTorch 2.13 has no fake kernel, and falls back to the real one only for static sizes."""
    result = outside_capture(lambda: func(*(real(0, item) for item in (x, *rest))))
    if isinstance(result, Tensor):
        return torch.empty_like(x, dtype=result.dtype)
    return tuple(torch.empty_like(x, dtype=y.dtype) for y in result)


def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """For an unbatched sample, PyTorch 2.13's fake kernel gives a vector, and eager a scalar."""
    func = aten.multilabel_margin_loss_forward
    loss, _ = outside_capture(lambda: func(real(0, x), real(-1, target), reduction))
    return x.new_empty(x.shape[: loss.dim()]), x.new_empty(target.shape)


_QUANTIZERS = [
    aten.fake_quantize_per_tensor_affine_cachemask.default,
    aten.fake_quantize_per_channel_affine_cachemask.default,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default,
    aten._fake_quantize_learnable_per_tensor_affine.default,
    aten._fake_quantize_learnable_per_channel_affine.default,
]
_KERNELS: dict[Any, Callable[..., Any]] = {
    aten._grouped_mm.default: _grouped_mm,
    aten.multilabel_margin_loss_forward.default: _multilabel_margin_loss,
    **{func: functools.partial(_fake_quantize, func) for func in _QUANTIZERS},
}
