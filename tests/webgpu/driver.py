"""Finding something for WebGPU to run on: a GPU, or the software driver in `SWIFTSHADER`."""

import ctypes
import functools
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import ortgrad


@functools.cache
def _absence():
    from ortgrad.runtime import webgpu

    if folder := os.environ.get("SWIFTSHADER"):
        os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
        os.environ["VK_ICD_FILENAMES"] = str(Path(folder, "vk_swiftshader_icd.json"))
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())
        ctypes.CDLL(str(Path(folder, "libvulkan.so.1")))  # The provider then finds it by its name.
    try:
        webgpu.adapter()
    except ortgrad.OrtgradError as error:
        if folder:
            raise
        return f"{error} Or set SWIFTSHADER, as docs/webgpu.md says."
    return None


def require():
    if reason := _absence():
        pytest.skip(reason)


def run(model, feeds):
    """An `onnx_ir.Model`'s outputs, computed as a Trainer on WebGPU would."""
    from ortgrad.runtime.ort import session_options
    from ortgrad.training.devices import WebGpu

    require()
    session = WebGpu(0).load(model, session_options())
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def run_gradients(model, feeds):
    """With `--through-webgpu`, the tests of the templates hold WebGPU's kernels to their values."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "WebGPU has no kernel")
        return run(ir.from_proto(model), {name: np.array(x) for name, x in feeds.items()})
