"""How a `Trainer` loads models and places data on each kind of device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.errors import OrtgradError, warn
from ortgrad.passes.lower import lower
from ortgrad.passes.simplify import Rule
from ortgrad.runtime import webgpu
from ortgrad.runtime.ort import PROVIDERS, ort, reinstall
from ortgrad.targets.webgpu import target
from ortgrad.targets.webgpu.rules import fits_int32
from ortgrad.training.seeded_random import CPU_RULES


class Device:
    """The CPU. Subclasses load models and place data on other devices."""

    kind = "cpu"  # ONNX Runtime's Python name for this device's memory.

    def __init__(self, index: int) -> None:
        self.index = index

    def load(self, model: ir.Model, options: Any) -> Any:
        """Create an InferenceSession on this device. It never falls back to another device."""
        return ort().InferenceSession(
            _lowered(model, CPU_RULES), options, [PROVIDERS["cpu"]], enable_fallback=False
        )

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

    def load(self, model: ir.Model, options: Any) -> Any:
        if hasattr(ort(), "preload_dlls"):  # Since 1.21, this loads CUDA from NVIDIA's wheels.
            ort().preload_dlls()
        # Passing `device_id` makes every load log a warning, so omit the default.
        device_id = {"device_id": str(self.index)} if self.index else {}
        chosen = [(PROVIDERS["cuda"], {"use_tf32": "0", **device_id})]
        session = ort().InferenceSession(_lowered(model), options, chosen, enable_fallback=False)
        if PROVIDERS["cuda"] not in session.get_providers():
            raise OrtgradError(
                f"ONNX Runtime could not start its {PROVIDERS['cuda']}, most often because CUDA or "
                "cuDNN libraries are missing. Run `pip install 'onnxruntime-gpu[cuda,cudnn]'`."
            )
        return session


class WebGpu(Device):
    kind = "webgpu"

    def __init__(self, index: int) -> None:
        if index:
            raise OrtgradError('WebGPU chooses its own GPU, so the device is plain "webgpu".')
        webgpu.adapter()
        super().__init__(index)

    def load(self, model: ir.Model, options: Any) -> Any:
        target.WebGpu().lower(model.graph)
        sizes, misfits = target.host_nodes(model.graph)
        session = webgpu.load(ir.to_proto(model).SerializeToString(), options, sizes + misfits)
        expected = set(sizes)
        on_cpu = Counter(n.op_type for n in webgpu.nodes_on_cpu(session) if n.name not in expected)
        if on_cpu:
            counts = ", ".join(f"{count} {op_type}" for op_type, count in on_cpu.most_common())
            warn(
                f"WebGPU has no kernel for some nodes, which run on the CPU between "
                f"copies: {counts}."
            )
        return session

    def put(self, data: np.ndarray) -> Any:
        if data.dtype == np.int64 and not fits_int32(data):
            raise OrtgradError(
                "WebGPU's integers have 32 bits, and the data has one that is larger."
            )
        return super().put(data)


def _lowered(model: ir.Model, rules: Mapping[str, Rule] | None = None) -> bytes:
    lower(model.graph, rules)
    return ir.to_proto(model).SerializeToString()


DEVICES: dict[str, type[Device]] = {"cpu": Device, "cuda": Cuda, "webgpu": WebGpu}


def device_named(name: object) -> Device:
    """The device with a name such as "cpu", "cuda" or "cuda:1"."""
    kind, colon, index = str(name).partition(":")
    if kind not in DEVICES or (colon and not index.isdecimal()):
        raise OrtgradError(f"There is no device {name!r}. The choices are {', '.join(DEVICES)}.")
    return DEVICES[kind](int(index or 0))
