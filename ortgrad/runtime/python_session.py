"""Sessions through ONNX Runtime's Python module: on CUDA, and where generated code cannot run."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from onnx_ir import DataType

from ortgrad.errors import UnsupportedError
from ortgrad.runtime import cuda, cuda_memory
from ortgrad.runtime.allocation import Allocator
from ortgrad.runtime.lowered import CudaRequirements, Lowered
from ortgrad.runtime.ort import (
    device_guard,
    load,
    native,
    ort,
    refuse_capture,
    session_options,
    share_cpu_arena,
)
from ortgrad.runtime.session import RunError, RunRecord, Session, dense_copy, has_neg_bit
from ortgrad.runtime.threads import torch_thread_pauser
from ortgrad.torch_internals import from_dlpack, to_dlpack


class PythonSession(Session):
    def __init__(
        self, graph: Lowered, device: torch.device, output_devices: Sequence[torch.device]
    ) -> None:
        self._devices = [_ort_device(where) for where in output_devices]
        self._vector, self._options = native().OrtValueVector, ort().RunOptions()
        self._flagged = _takes_bool_flag()
        super().__init__(graph, device)

    def hold(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return list(map(self._as_vector(tensors).__getitem__, range(len(tensors))))

    def as_tensor(self, value: Any) -> torch.Tensor:
        tensor = from_dlpack(self._as_vector([value]).dlpack_at(0))
        return tensor.view(torch.bool) if value.element_type() == DataType.BOOL else tensor

    def _run(self, values: list[Any], count: int, targets: list[Any], receipt: Any) -> list[Any]:
        rest = range(len(targets), len(self.graph.outputs))
        session = self._opened.get(None) or self._open(None)
        fetches = self._as_vector([*targets, *[self._unallocated] * len(rest)] if targets else ())

        def outputs(_: None) -> list[Any]:
            return [self._tensor(fetches, i) for i in rest[:count]] + [
                fetches[i] for i in rest[count:]
            ]

        if self.threads > 1:
            torch_thread_pauser()()
        return self._execute(session, self._as_vector(values), fetches, outputs, receipt)

    @functools.cached_property
    def _unallocated(self) -> Any:
        """An empty OrtValue. In a run's outputs, it asks ONNX Runtime to allocate that one."""
        self._binding = native().SessionIOBinding(next(iter(self._opened.values())))
        self._binding.bind_output(self.graph.outputs[0], self._devices[0])
        return self._binding.get_outputs()[0]

    def _as_vector(self, values: Iterable[Any]) -> Any:
        vector = self._vector()
        for x in values:
            if not isinstance(x, torch.Tensor):
                vector.push_back(x)
                continue
            plain = (
                x.layout == torch.strided
                and x.is_contiguous()
                and x.data_ptr()
                and not has_neg_bit(x)
            )
            x, flag = x if plain and cuda.is_aligned(x) else dense_copy(x), x.dtype == torch.bool
            if self._flagged:
                vector.push_back(to_dlpack(x.view(torch.uint8) if flag else x), flag)
            else:
                vector.push_back(
                    dlpack_tensor=to_dlpack(x)
                )  # The keyword picks the overload faster.
        return vector

    def _tensor(self, fetches: Any, position: int) -> torch.Tensor:
        tensor = from_dlpack(fetches.dlpack_at(position))
        return tensor.view(torch.bool) if position in self.graph.flags else tensor

    def _execute(self, session: Any, feeds: Any, fetches: Any, outputs: Any, receipt: Any) -> Any:
        graph, receipt = self.graph, RunRecord() if receipt is None else receipt
        arguments = self._options, graph.inputs, feeds, graph.outputs, fetches, self._devices
        try:
            return receipt.call(session.run_with_ortvaluevector, arguments, outputs)
        except Exception as error:
            raise RunError(str(error)) from None

    def _load(self, settings: Any) -> Any:
        options = session_options(self.threads)
        options.enable_mem_pattern = self.graph.small  # It saves allocations, but not memory.
        options.enable_mem_reuse = self.graph.small  # A buffer planned for reuse stays alive.
        options.execution_order = ort().ExecutionOrder.PRIORITY_BASED  # The graph's own order.
        if self._profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, self._profile_prefix
        return self._load_with(options, settings)._sess

    def _load_with(self, options: Any, settings: Any) -> Any:
        share_cpu_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        return load(self.graph.model, self.device, options)


class CudaSession(PythonSession):
    """Queues its work on PyTorch's current stream, and writes its results to PyTorch's memory."""

    def __init__(
        self, graph: Lowered, device: torch.device, output_devices: Sequence[torch.device]
    ) -> None:
        self._needs = needs = CudaRequirements(*graph.needs)
        devices = [*output_devices, *[device] * needs.checked]
        if others := {where for where in devices if where.type != "cpu"} - {device}:
            raise UnsupportedError(f"it works on both {device} and {others.pop()}")
        self._allocate, self._count = Allocator(needs.plan, devices), len(output_devices)
        super().__init__(graph, device, devices)
        weakref.finalize(self, _close, device, vars(self)).atexit = False
        # Only a run that ends with a wait frees the pinned memory that its kernels have taken.
        if not (needs.pins or any(devices[i].type == "cpu" for i in needs.computed)):
            self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def _run(self, values: list[Any], count: int, targets: list[Any], receipt: Any) -> list[Any]:
        with device_guard(self.device):
            try:
                settings = self._settings()
            except UnsupportedError as error:  # A flag has changed since the graph was compiled.
                raise RunError(str(error)) from None
            return self._queue(settings, values, count, targets, receipt)

    def _queue(
        self, settings: Any, values: list[Any], count: int, targets: list[Any], receipt: Any
    ) -> list[Any]:
        session = self._opened.get(settings) or self._open(settings)
        feeds, rest = self._as_vector(values), range(len(targets), self._count)
        made: list[Any] = self._allocate(feeds, skip=len(targets))
        fetches = self._as_vector(
            [*targets, *(self._unallocated if y is None else y for y in made[len(targets) :])]
        )

        def outputs(_: None) -> list[Any]:
            # A copy, since `record_stream` protects only the tensors that PyTorch has made.
            tensors = [
                self._tensor(fetches, i).clone() if made[i] is None else made[i]
                for i in rest[:count]
            ]
            return tensors + [fetches[i] for i in rest[count:]]

        try:
            results = self._execute(session, feeds, fetches, outputs, receipt)
        except RunError as error:
            if not cuda_memory.is_out_of_memory(error):
                raise
            # No retry if state may be half written, or if PyTorch's allocator has itself retried.
            if targets or cuda_memory.uses_pytorch_allocator(self.device):
                raise RunError(f"CUDA out of memory. {error}") from None
            torch.cuda.empty_cache()  # PyTorch may hold the free memory.
            results = self._execute(session, feeds, fetches, outputs, receipt)
        if self._needs.checked:
            cuda.assert_indices(made[-1])
        return results

    def _settings(self) -> cuda.Settings:
        refuse_capture()
        cuda.check_flags(self.graph)
        return cuda.Settings.current(self.device, self._needs.products)

    def _load_with(self, options: Any, settings: cuda.Settings) -> Any:
        options.use_deterministic_compute = settings.deterministic
        if cuda_memory.uses_pytorch_allocator(self.device):
            options.add_session_config_entry("session.use_env_allocators", "1")
        return load(self.graph.model, self.device, options, settings.provider_options())


def _close(device: torch.device, attributes: dict[str, Any]) -> None:
    with device_guard(device):
        attributes.clear()


def _ort_device(device: torch.device) -> Any:
    kind = native().OrtDevice
    return kind(getattr(kind, device.type)(), kind.default_memory(), device.index or 0)


@functools.cache
def _takes_bool_flag() -> bool:
    """Whether a bool tensor must be passed as uint8 with a flag, as in ONNX Runtime 1.22."""
    return "is_bool_tensor" in (native().OrtValueVector.push_back.__doc__ or "")
