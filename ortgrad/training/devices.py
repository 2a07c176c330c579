"""All that is particular to each device that a `Trainer` can run on."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortgrad.errors import OrtgradError
from ortgrad.runtime.ort import PROVIDERS, ort, reinstall


class Device:
    """The CPU. A subclass says how to load a model on another device, and how to put data there."""

    kind = "cpu"  # As ONNX Runtime's Python module names its memory.

    def __init__(self, index: int) -> None:
        self.index = index

    def load(self, model: bytes, options: Any) -> Any:
        """An InferenceSession on this device, never on another in its place."""
        return ort().InferenceSession(model, options, [PROVIDERS["cpu"]], enable_fallback=False)

    def put(self, data: np.ndarray) -> Any:
        """An OrtValue in this device's memory."""
        return ort().OrtValue.ortvalue_from_numpy(data, self.kind, self.index)

    def bind_output(self, binding: Any, name: str) -> None:
        """Have a run leave this output in this device's memory."""
        binding.bind_output(name, self.kind, self.index)


class Cuda(Device):
    kind = "cuda"

    def __init__(self, index: int) -> None:
        if PROVIDERS["cuda"] not in ort().get_available_providers():
            raise OrtgradError(
                f"This ONNX Runtime has no {PROVIDERS['cuda']}. {reinstall('onnxruntime-gpu')}"
            )
        super().__init__(index)

    def load(self, model: bytes, options: Any) -> Any:
        if hasattr(ort(), "preload_dlls"):  # From 1.21 on. It finds NVIDIA's own wheels.
            ort().preload_dlls()
        number = {"device_id": str(self.index)} if self.index else {}  # With it, every load warns.
        chosen = [(PROVIDERS["cuda"], {"use_tf32": "0", **number})]
        session = ort().InferenceSession(model, options, chosen, enable_fallback=False)
        if PROVIDERS["cuda"] not in session.get_providers():
            raise OrtgradError(
                f"ONNX Runtime could not start its {PROVIDERS['cuda']}, most often because CUDA or "
                "cuDNN libraries are missing. Run `pip install 'onnxruntime-gpu[cuda,cudnn]'`."
            )
        return session


DEVICES: dict[str, type[Device]] = {"cpu": Device, "cuda": Cuda}


def device_named(name: object) -> Device:
    """From a name such as "cpu", "cuda" or "cuda:1"."""
    kind, colon, index = str(name).partition(":")
    if kind not in DEVICES or (colon and not index.isdecimal()):
        raise OrtgradError(f"There is no device {name!r}. The choices are {', '.join(DEVICES)}.")
    return DEVICES[kind](int(index or 0))
