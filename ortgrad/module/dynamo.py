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
    config = internals.dynamo_config
    # transformers adds these to Logger. A one-off notice must not break the graph for good.
    once = [method for name, method in vars(logging.Logger).items() if name.endswith("_once")]
    wanted = {
        "allow_rnn": True,
        "trace_autograd_ops": True,
        "use_numpy_random_stream": True,  # Or NumPy's draws come from PyTorch's generator.
        "skip_nnmodule_hook_guards": False,  # Or a hook added after the first call never runs.
        "skip_fsdp_guards": False,
        "use_recursive_dict_tags_for_guards": False,
        # In older releases, this short cut overlooks that a parameter was frozen.
        "skip_tensor_guards_with_matching_dict_tags": torch.__version__ >= "2.13",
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
    with config.patch(wanted), patches, corrections(whole=whole), _without_advice():
        yield


@contextlib.contextmanager
def _without_advice() -> Iterator[None]:
    """Dynamo logs a dozen lines at `item()`. The wrapper reports that break itself."""

    def passes(record: logging.LogRecord) -> bool:
        return "Graph break from `Tensor.item()`" not in str(record.msg)

    logger = logging.getLogger("torch._dynamo.variables.tensor")
    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)


def isolation() -> dict[str, Any]:
    """Arguments for `torch.compile` that keep one wrapper's recompilations from another's."""
    known = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    return {"isolate_recompiles": True} if known else {}
