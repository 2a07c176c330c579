"""Sessions through ONNX Runtime's Python module: on CUDA, and where generated code cannot run."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from onnx_ir import DataType

from ortgrad.errors import UnsupportedError
from ortgrad.runtime import cuda
from ortgrad.runtime.allocation import Allocator
from ortgrad.runtime.lowered import Lowered, Needs
from ortgrad.runtime.ort import guarded, load, native, ort, session_options, share_cpu_arena
from ortgrad.runtime.session import RunError, Session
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
        return list(map(self._gathered(tensors).__getitem__, range(len(tensors))))

    def held_bytes(self, value: Any) -> int:
        return math.ceil(math.prod(value.shape()) * DataType(value.element_type()).itemsize)

    def _run(self, values: list[Any], count: int, targets: list[Any]) -> list[Any]:
        rest = range(len(targets), len(self.graph.outputs))
        fetches = self._gathered([*targets, *[self._blank] * len(rest)] if targets else ())
        if self.threads > 1:
            torch_thread_pauser()()
        self._execute(self._opened.get(None) or self._open(None), self._gathered(values), fetches)
        return [self._tensor(fetches, i) for i in rest[:count]] + [fetches[i] for i in rest[count:]]

    @functools.cached_property
    def _blank(self) -> Any:
        """An output that was never made, which stands for one that the run allocates."""
        self._binding = native().SessionIOBinding(next(iter(self._opened.values())))
        self._binding.bind_output(self.graph.outputs[0], self._devices[0])
        return self._binding.get_outputs()[0]

    def _gathered(self, values: Iterable[Any]) -> Any:
        vector = self._vector()
        for x in values:
            if not isinstance(x, torch.Tensor):
                vector.push_back(x)
            elif self._flagged:
                flag = x.dtype == torch.bool
                vector.push_back(to_dlpack((x.view(torch.uint8) if flag else x).contiguous()), flag)
            else:
                # By name, it is quicker.
                vector.push_back(dlpack_tensor=to_dlpack(x.contiguous().resolve_neg()))
        return vector

    def _tensor(self, fetches: Any, position: int) -> torch.Tensor:
        tensor = from_dlpack(fetches.dlpack_at(position))
        return tensor.view(torch.bool) if position in self.graph.flags else tensor

    def _execute(self, session: Any, feeds: Any, fetches: Any) -> None:
        names = self.graph.inputs, self.graph.outputs
        try:
            session.run_with_ortvaluevector(
                self._options, names[0], feeds, names[1], fetches, self._devices
            )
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
        self._needs = needs = Needs(*graph.needs)
        devices = [*output_devices, *[device] * needs.checked]
        if others := {where for where in devices if where.type != "cpu"} - {device}:
            raise UnsupportedError(f"it works on both {device} and {others.pop()}")
        self._allocate, self._count = Allocator(needs.plan, devices), len(output_devices)
        super().__init__(graph, device, devices)
        weakref.finalize(self, _close, device, vars(self)).atexit = False
        if not any(devices[i].type == "cpu" for i in needs.computed):
            self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def _run(self, values: list[Any], count: int, targets: list[Any]) -> list[Any]:
        feeds = self._gathered(values)
        made: list[Any] = self._allocate(feeds, skip=len(targets))
        fetches = self._gathered(
            [*targets, *(self._blank if y is None else y for y in made[len(targets) :])]
        )
        settings = self._settings()
        session = self._opened.get(settings) or self._open(settings)
        with guarded(self.device):
            try:
                self._execute(session, feeds, fetches)
            except RunError as error:
                if targets or "Failed to allocate" not in str(error):  # It may have written some.
                    raise
                torch.cuda.empty_cache()  # PyTorch may hold the free memory.
                self._execute(session, feeds, fetches)
        if self._needs.checked:
            cuda.assert_indices(made[-1])
        rest = range(len(targets), self._count)
        # A copy, since `record_stream` protects only memory that is PyTorch's own.
        tensors = [
            self._tensor(fetches, i).clone() if made[i] is None else made[i] for i in rest[:count]
        ]
        return tensors + [fetches[i] for i in rest[count:]]

    def _settings(self) -> cuda.Settings:
        return cuda.Settings.current(self.device, self._needs.products)

    def _load_with(self, options: Any, settings: cuda.Settings) -> Any:
        if self._needs.unordered and torch.are_deterministic_algorithms_enabled():
            reason = "on a GPU, ONNX Runtime has no deterministic kernel for it"
            raise UnsupportedError(reason, self.graph.sources[self._needs.unordered])
        options.use_deterministic_compute = settings.deterministic
        if cuda.shares_arena(self.device, settings.stream):
            options.add_session_config_entry("session.use_env_allocators", "1")
        return load(self.graph.model, self.device, options, settings.provider_options())


def _close(device: torch.device, attributes: dict[str, Any]) -> None:
    with guarded(device):
        attributes.clear()


def _ort_device(device: torch.device) -> Any:
    kind = native().OrtDevice
    return kind(getattr(kind, device.type)(), kind.default_memory(), device.index or 0)


@functools.cache
def _takes_bool_flag() -> bool:
    """Older builds take a bool tensor as uint8, with a flag."""
    return "is_bool_tensor" in (native().OrtValueVector.push_back.__doc__ or "")
