"""Running a folder's graphs on values that stay in ONNX Runtime from one run to the next."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from ortgrad.errors import OrtgradError, warn
from ortgrad.kernels.codegen.processor import Processor
from ortgrad.passes.lower import lower
from ortgrad.runtime.array_session import ArraySession, OrtValue, SerializedModel, host_processor
from ortgrad.runtime.ort import ort, session_options, share_cpu_arena
from ortgrad.training.cache import with_kernels
from ortgrad.training.devices import Device, device_named

Run = Callable[[Mapping[str, Any], Sequence[str]], list[Any]]  # (inputs, output names)
Read = Callable[[], tuple[ir.Model, Path]]  # Reads a model, and gives its data's folder too.


class Backend(Protocol):
    def open(self, read: Read) -> Run: ...

    def put(self, data: np.ndarray) -> Any:
        """A value that a run can read. It may share the array, which must be contiguous."""

    def get(self, value: Any) -> np.ndarray:
        """The data of a value. It may share the value's memory, so it must not be written to."""


class Standard:
    """ONNX Runtime's own kernels, through its Python module. Scalars stay on the host."""

    def __init__(self, device: Device) -> None:
        self._device, self._host = device, Device(0)

    def open(self, read: Read) -> Run:
        model, data = read()
        options = session_options(_threads())
        options.enable_mem_pattern = options.enable_mem_reuse = False  # Both cost memory.
        options.execution_order = ort().ExecutionOrder.PRIORITY_BASED  # The graph's own order.
        share_cpu_arena()
        for key, setting in _settings(data).items():
            options.add_session_config_entry(key, setting)
        scalars = {y.name for y in model.graph.outputs if y.shape == []}
        session = self._device.load(model, options)

        def run(inputs: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
            binding = session.io_binding()
            for name, value in inputs.items():
                binding.bind_ortvalue_input(name, value)
            for name in outputs:
                (self._host if name in scalars else self._device).bind_output(binding, name)
            session.run_with_iobinding(binding)
            return binding.get_outputs()

        return run

    def put(self, data: np.ndarray) -> Any:
        return (self._device if data.ndim else self._host).put(data)

    def get(self, value: Any) -> np.ndarray:
        return value.numpy()


class Generated:
    """Kernels that are generated for the graph, on the CPU."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor

    def open(self, read: Read) -> Run:
        try:
            return self._open(read, lambda model: with_kernels(model, self._processor))
        except Exception as error:  # Whatever went wrong, the file can run on stock kernels.
            run = self._open(read, _without_kernels)
            warn(f"The model runs on standard kernels, since generating its own failed: {error!r}")
            return run

    def _open(self, read: Read, serialize: Callable[[ir.Model], SerializedModel]) -> Run:
        model, data = read()
        serialized = serialize(model)
        del model
        gc.collect()  # A large graph holds hundreds of megabytes, which the session can reuse.
        return ArraySession(serialized, self._processor, _threads(), _settings(data)).run

    def put(self, data: np.ndarray) -> OrtValue:
        return OrtValue.of(data)

    def get(self, value: OrtValue) -> np.ndarray:
        return value.numpy()


def _without_kernels(model: ir.Model) -> SerializedModel:
    lower(model.graph)
    return SerializedModel.of(model)


def backend_for(device_name: str, kernels: str) -> Backend:
    if kernels not in ("generated", "standard"):
        raise OrtgradError(f'`kernels` is "generated" or "standard", not {kernels!r}.')
    device = device_named(device_name)
    if kernels == "generated" and type(device) is Device and (processor := host_processor()):
        return Generated(processor)
    return Standard(device)


def _settings(data: Path) -> dict[str, str]:
    return {
        "session.use_env_allocators": "1",  # Training and evaluation share one pool of memory.
        "session.model_external_initializers_file_folder_path": str(data),
    }


def _threads() -> int:
    """As many as `OMP_NUM_THREADS` says, or else one for each core that the process may use."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
