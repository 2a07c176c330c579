"""Errors that a fake kernel raises, though eager's may not."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from ortgrad import torch_internals as internals


class FakeIndexError(IndexError, RuntimeError):
    """Dynamo passes a plain IndexError on as the user's. It reports this one as its own failure."""


def contain_errors(undo: contextlib.ExitStack) -> None:
    """Let eager have the last word on an IndexError, until `undo` closes."""
    undo.enter_context(internals.around_fake_kernels(_dispatch))


def _dispatch(stock: Callable[[], Any], mode: Any, func: Any, args: Any, kwargs: Any) -> Any:
    if func is torch.ops.aten.roll.default and 0 in map(internals.size_hint, args[0].shape):
        with mode:  # Eager does not even look at the axes.
            return args[0].clone()
    try:
        return stock()
    except FakeIndexError:
        raise
    except IndexError as error:
        raise FakeIndexError(*error.args) from error
