"""Asking a provider whether it has a kernel for a node.

The test is to load a model of that one node. Listing the kernel registry would not do: that call
crashes onnxruntime-gpu without TensorRT, is absent from the training build, and ignores attributes.
"""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path

import onnx
import torch

from ortgrad.errors import OrtgradError
from ortgrad.runtime import bridge
from ortgrad.runtime.c_session import save_as_loaded
from ortgrad.runtime.ort import PROVIDERS, device_guard, load, provider, session_options


@functools.lru_cache(maxsize=4096)
def has_kernel(device: torch.device, model: bytes) -> bool:
    """Whether the model's one node runs as it is, on the device's own provider."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "loaded.onnx")
        try:
            if device.type == "cpu" and not bridge.obstacle():
                save_as_loaded(model, path)
            else:
                _save_as_loaded(device, model, path)
        except OrtgradError:
            raise
        except Exception:  # ONNX Runtime's errors have no base class of their own.
            return False
        # A node with no kernel may still load, expanded as a function or wrapped in casts.
        return _operators(path.read_bytes()) == _operators(model)


def _save_as_loaded(device: torch.device, model: bytes, path: Path) -> None:
    options = session_options()
    options.optimized_model_filepath = str(path)
    if provider(device) != PROVIDERS["cpu"]:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with device_guard(device):
        load(model, device, options)


def _operators(model: bytes) -> list[str]:
    return [node.op_type for node in onnx.load_from_string(model).graph.node]
