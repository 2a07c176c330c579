"""Handling an IndexError from a fake kernel, which eager's kernel may not raise."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from ortgrad import torch_internals as internals


class FakeIndexError(IndexError, RuntimeError):
    """Dynamo re-raises a plain IndexError as the user's, but treats this as a tracing failure."""


def contain_errors(undo: contextlib.ExitStack) -> None:
    """Make an IndexError from a fake kernel fall back to eager, until `undo` closes."""
    undo.enter_context(internals.around_fake_kernels(_dispatch))


def _dispatch(original: Callable[[], Any], mode: Any, func: Any, args: Any, kwargs: Any) -> Any:
    if func is torch.ops.aten.roll.default and 0 in map(internals.size_hint, args[0].shape):
        with mode:  # For an empty tensor, eager does not check the axes.
            return args[0].clone()
    try:
        return original()
    except FakeIndexError:
        raise
    except IndexError as error:
        raise FakeIndexError(*error.args) from error
