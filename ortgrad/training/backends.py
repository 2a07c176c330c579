"""Running a folder's graphs on values that stay in ONNX Runtime from one run to the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from ortgrad.passes.lower import lower
from ortgrad.runtime.ort import ort, session_options
from ortgrad.training.devices import Device

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
Run = Callable[[Mapping[str, Any], Sequence[str]], list[Any]]  # From inputs, the named outputs.


class Backend(Protocol):
    def open(self, model: ir.Model, data: Path) -> Run:
        """Load a model, which it may change. `data` is the folder of its external data."""

    def put(self, data: np.ndarray) -> Any:
        """A value that a run can read. It may share the array, which must be contiguous."""

    def get(self, value: Any) -> np.ndarray:
        """The data of a value. It may share the value's memory, so nothing must write to it."""


class Standard:
    """ONNX Runtime's own kernels, through its Python module. Scalars stay on the host."""

    def __init__(self, device: Device) -> None:
        self._device, self._host = device, Device(0)

    def open(self, model: ir.Model, data: Path) -> Run:
        options = session_options(threads=0)
        options.enable_mem_pattern = options.enable_mem_reuse = False  # Both cost memory.
        options.execution_order = ort().ExecutionOrder.PRIORITY_BASED  # The graph's own order.
        options.add_session_config_entry(DATA_FOLDER, str(data))
        lower(model.graph)
        scalars = {y.name for y in model.graph.outputs if y.shape == []}
        session = self._device.load(ir.to_proto(model).SerializeToString(), options)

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
