"""Corrections to PyTorch's tracing tables, in force only inside `with patches`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ortgrad import torch_internals as internals
from ortgrad.capture.autocast import PACKED, RECURRENT, UPSAMPLING, result_types, upsampled
from ortgrad.capture.ctc import trace_ctc_loss
from ortgrad.capture.fake_errors import contain_errors
from ortgrad.capture.fake_kernels import supply_fake_kernels
from ortgrad.capture.fake_strides import correct_strides

aten = torch.ops.aten
_HEAVY_LAYERS = {
    Path(inspect.getfile(layer)).as_posix()
    for layer in (nn.Linear, nn.Conv2d, nn.MultiheadAttention, nn.Transformer, nn.LSTM)
}
_QUANTIZATION = f"{Path(torch.__file__).parent.as_posix()}/ao/quantization/"


class Patches:
    """Changes to tables that all threads share, in force while any thread is capturing."""

    def __init__(self, install: Callable[[contextlib.ExitStack], None]) -> None:
        self._install = install
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                with contextlib.ExitStack() as undo:
                    self._install(undo)
                    self._undo = undo.pop_all()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()


def _install(undo: contextlib.ExitStack) -> None:
    # After a graph break in a loop, Dynamo compiles each function that the loop calls, unless it is
    # PyTorch's. Add PyTorch's compute-heavy layers, so that they are still compiled.
    entered = internals.files_that_dynamo_enters()
    undo.callback(entered.difference_update, _HEAVY_LAYERS - entered)
    entered |= _HEAVY_LAYERS
    inlined = internals.files_that_dynamo_inlines()
    undo.callback(inlined.difference_update, {_QUANTIZATION} - inlined)
    inlined.add(_QUANTIZATION)
    _wrap(undo, internals.fake_kernels, aten.masked_select.default, _masked_select)
    correct_strides(undo)
    contain_errors(undo)
    supply_fake_kernels(undo)
    trace_ctc_loss(undo)
    for func in (*RECURRENT, *PACKED):
        undo.callback(internals.forget_dispatch, func)
        shapes = functools.partial(_recurrent if func in RECURRENT else _packed, func)
        _wrap(undo, internals.decomposition_table, func, shapes)
        for key in func.py_kernels:
            _wrap(undo, func.py_kernels, key, shapes)
        internals.forget_dispatch(func)
    for func in UPSAMPLING:
        undo.callback(internals.forget_dispatch, func)
        for key in func.py_kernels:
            _wrap(undo, func.py_kernels, key, upsampled)
        internals.forget_dispatch(func)


def _wrap(
    undo: contextlib.ExitStack, table: dict[Any, Any], key: Any, wrapper: Callable[..., Any]
) -> None:
    undo.callback(table.__setitem__, key, table[key])
    table[key] = functools.partial(wrapper, table[key])


patches = Patches(_install)


def _masked_select(
    original: Callable[..., Any], mode: Any, func: Any, x: Tensor, mask: Tensor
) -> Any:
    """Broadcast `x` first. PyTorch 2.13 bounds the result's size by `x`, even for a larger mask."""
    return original(mode, func, x.expand(torch.broadcast_shapes(x.shape, mask.shape)), mask)


def _recurrent(
    func: Any, original: Callable[..., Any], x: Tensor, hx: Any, weights: Any, *flags: Any
) -> Any:
    """A recurrent layer's fake results. PyTorch would unroll it, and specialize its length."""
    if not isinstance(x, internals.FakeTensor):
        return original(x, hx, weights, *flags)
    *_, bidirectional, batch_first = flags
    states = hx if isinstance(hx, list | tuple) else [hx]
    # Like the real layer, this propagates `requires_grad` and saves its operands.
    link = torch.stack([(t * t).sum() for t in (x, *states, *weights)]).sum()
    steps = x.transpose(0, 1) if batch_first else x
    y = x.new_empty(*steps.shape[:2], states[0].shape[2] * (1 + bidirectional)) + link
    results = (
        y.transpose(0, 1) if batch_first else y,
        *(s.new_empty(s.shape) + link for s in states),
    )
    if not torch.is_autocast_enabled(x.device.type):
        return results
    return tuple(map(Tensor.to, results, result_types(func, x, hx, weights, *flags)))


def _packed(func: Any, original: Callable[..., Any], x: Tensor, sizes: Tensor, *rest: Any) -> Any:
    """As `_recurrent`, for a packed sequence, where PyTorch would need the lengths' values."""
    if not isinstance(x, internals.FakeTensor):
        return original(x, sizes, *rest)
    y, *states = _recurrent(func, original, x.unsqueeze(1), *rest, False)
    return y.squeeze(1), *states
