"""Dynamo's configuration while it captures for the wrapper. All of it is restored afterwards."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Iterator
from typing import Any

import torch

from ortgrad import torch_internals as internals
from ortgrad.capture.patches import patches
from ortgrad.module.dynamo_patches import patched_dynamo


@contextlib.contextmanager
def settings(*, whole: bool) -> Iterator[None]:
    """Configure Dynamo to capture one whole graph, or to allow graph breaks."""
    # transformers adds methods such as `warning_once` to Logger. A message that is logged once must
    # not break the graph at every call.
    once = [method for name, method in vars(logging.Logger).items() if name.endswith("_once")]
    with (
        internals.dynamo_settings(whole, once),
        patches,
        patched_dynamo(whole=whole),
        _without_item_log(),
    ):
        yield


@contextlib.contextmanager
def _without_item_log() -> Iterator[None]:
    """Hide Dynamo's long log message at `item()`. The wrapper reports that break itself."""

    def passes(record: logging.LogRecord) -> bool:
        return "Graph break from `Tensor.item()`" not in str(record.msg)

    logger = internals.tensor_logger()
    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)


def isolation() -> dict[str, Any]:
    """Arguments for `torch.compile` that count each wrapper's recompilations separately."""
    supported = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    return {"isolate_recompiles": True} if supported else {}
