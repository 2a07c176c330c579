"""How Dynamo is set up while it captures for the wrapper. Everything is undone afterwards."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ortgrad import torch_internals as internals

aten = torch.ops.aten
_RECURRENT = [packet.input for packet in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)]
_HEAVY_LAYERS = {
    Path(inspect.getfile(layer)).as_posix()
    for layer in (nn.Linear, nn.Conv2d, nn.MultiheadAttention, nn.Transformer, nn.LSTM)
}


@contextlib.contextmanager
def settings(*, whole: bool) -> Iterator[None]:
    """Capture in one graph, or in parts."""
    config = internals.dynamo_config
    # transformers adds these to Logger. A one-off notice must not break the graph for good.
    once = [method for name, method in vars(logging.Logger).items() if name.endswith("_once")]
    wanted = {
        "allow_rnn": True,
        "trace_autograd_ops": True,
        "skip_nnmodule_hook_guards": False,  # Or a hook added after the first call never runs.
        "skip_fsdp_guards": False,
        "allow_unspec_int_on_nn_module": True,  # Or a step counter recompiles at every call.
        "recompile_limit": 64,
        "accumulated_recompile_limit": 2**20,  # It counts every model of a class together.
        # A call that has partly run cannot start again, so there Dynamo's own warning must do.
        "fail_on_recompile_limit_hit": whole,
        "suppress_errors": False,
        "record_runtime_overhead": False,
        "optimize_ddp": False,  # The partition cuts for DDP itself, whatever the bucket's size.
        "ignore_logger_methods": {*config.ignore_logger_methods, *once},
    }
    with config.patch(wanted), _patches:
        yield


def isolation() -> dict[str, Any]:
    """Arguments for `torch.compile` that keep one wrapper's recompilations from another's."""
    known = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    return {"isolate_recompiles": True} if known else {}


class _Patches:
    """Changes to tables that all threads share, in force while any thread is capturing."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._install()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()

    def _install(self) -> None:
        # After a break in a loop, Dynamo starts again at each function that the loop calls, except
        # PyTorch's own. The layers that do the heavy work must be among them.
        entered = internals.files_that_dynamo_enters()
        self._undo.callback(entered.difference_update, _HEAVY_LAYERS - entered)
        entered |= _HEAVY_LAYERS
        self._wrap(internals.fake_kernels, aten.masked_select.default, _masked_select)
        for func in _RECURRENT:
            self._undo.callback(internals.forget_dispatch, func)
            self._wrap(internals.decomposition_table, func, _recurrent)
            for key in func.py_kernels:
                self._wrap(func.py_kernels, key, _recurrent)
            internals.forget_dispatch(func)

    def _wrap(self, table: dict[Any, Any], key: Any, wrapper: Callable[..., Any]) -> None:
        self._undo.callback(table.__setitem__, key, table[key])
        table[key] = functools.partial(wrapper, table[key])


_patches = _Patches()


def _masked_select(stock: Callable[..., Any], mode: Any, func: Any, x: Tensor, mask: Tensor) -> Any:
    """PyTorch bounds the result's size by that of `x`, though the mask may be larger."""
    return stock(mode, func, x.expand(torch.broadcast_shapes(x.shape, mask.shape)), mask)


def _recurrent(stock: Callable[..., Any], x: Tensor, hx: Any, weights: Any, *flags: Any) -> Any:
    """A recurrent layer's shapes. PyTorch unrolls the layer for them, which fixes its length."""
    if not isinstance(x, internals.FakeTensor) or torch.is_autocast_enabled(x.device.type):
        return stock(x, hx, weights, *flags)
    *_, bidirectional, batch_first = flags
    states = hx if isinstance(hx, list | tuple) else [hx]
    link = torch.stack([t.sum() for t in (x, *states, *weights)]).sum()  # For `requires_grad`.
    steps = x.transpose(0, 1) if batch_first else x
    y = x.new_empty(*steps.shape[:2], states[0].shape[2] * (1 + bidirectional)) + link
    return y.transpose(0, 1) if batch_first else y, *(s.new_empty(s.shape) + link for s in states)
