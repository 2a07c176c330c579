"""Fake kernels for calls that eager takes, but PyTorch's own fake kernels refuse or mistake."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ortgrad import torch_internals as internals
from ortgrad.capture.modes import outside_capture
from ortgrad.capture.strides import real
from ortgrad.capture.translator import aten


def supply_fake_kernels(undo: contextlib.ExitStack) -> None:
    """Use them until `undo` closes."""
    undo.enter_context(internals.around_fake_kernels(_dispatch))


def _dispatch(stock: Callable[[], Any], mode: Any, func: Any, args: Any, kwargs: Any) -> Any:
    if func not in _KERNELS:
        return stock()
    with mode:
        return _KERNELS[func](*args, **kwargs)


def _grouped_mm(a: Tensor, b: Tensor, offs: Any = None, *rest: Any) -> Tensor:
    """PyTorch's takes only bfloat16, and does not pad the rows to 16 bytes as eager does."""

    def raise_as_eager() -> None:
        """Every group is empty, so large weights are never touched."""
        aten._grouped_mm(real(None, a), real(None, b), *(real(0, x) for x in (offs, *rest)))

    outside_capture(raise_as_eager)
    groups = [(b if offs is None else offs).shape[0]] if a.dim() == b.dim() else []
    rows, columns, unit = a.shape[-2], b.shape[-1], 16 // a.element_size()
    step = (columns + unit - 1) // unit * unit
    return a.new_empty_strided([*groups, rows, columns], [*[rows * step] * len(groups), step, 1])


_KERNELS: dict[Any, Callable[..., Any]] = {aten._grouped_mm.default: _grouped_mm}
