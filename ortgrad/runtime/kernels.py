"""Asking a provider whether it has a kernel for a node.

It is shown the node. The kernel registry cannot be listed instead: onnxruntime-gpu crashes when
asked for it without TensorRT, the training build has no such call, and it ignores attributes.
"""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path

import onnx
import torch

from ortgrad.errors import OrtgradError
from ortgrad.runtime.ort import PROVIDERS, guarded, load, provider, session_options


@functools.lru_cache(maxsize=4096)
def has_kernel(device: torch.device, model: bytes) -> bool:
    """Whether the model's one node runs as it is, on the device's own provider."""
    options = session_options()
    if provider(device) != PROVIDERS["cpu"]:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with tempfile.TemporaryDirectory() as folder, guarded(device):
        options.optimized_model_filepath = path = str(Path(folder, "loaded.onnx"))
        try:
            load(model, device, options)
        except OrtgradError:
            raise
        except Exception:  # ONNX Runtime's errors have no base class of their own.
            return False
        # With no kernel, it may still load as a function's body, or between casts.
        return _operators(Path(path).read_bytes()) == _operators(model)


def _operators(model: bytes) -> list[str]:
    return [node.op_type for node in onnx.load_from_string(model).graph.node]
