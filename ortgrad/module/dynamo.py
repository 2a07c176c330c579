"""How Dynamo is set up while it captures for the wrapper. Everything is undone afterwards."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Iterator
from typing import Any

import torch

from ortgrad import torch_internals as internals
from ortgrad.capture.patches import patches
from ortgrad.module.corrections import corrections


@contextlib.contextmanager
def settings(*, whole: bool) -> Iterator[None]:
    """Capture in one graph, or in parts."""
    # transformers adds these to Logger. A one-off notice must not break the graph for good.
    once = [method for name, method in vars(logging.Logger).items() if name.endswith("_once")]
    with (
        internals.dynamo_settings(whole, once),
        patches,
        corrections(whole=whole),
        _without_advice(),
    ):
        yield


@contextlib.contextmanager
def _without_advice() -> Iterator[None]:
    """Dynamo logs a dozen lines at `item()`. The wrapper reports that break itself."""

    def passes(record: logging.LogRecord) -> bool:
        return "Graph break from `Tensor.item()`" not in str(record.msg)

    logger = internals.tensor_logger()
    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)


def isolation() -> dict[str, Any]:
    """Arguments for `torch.compile` that keep one wrapper's recompilations from another's."""
    known = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    return {"isolate_recompiles": True} if known else {}
