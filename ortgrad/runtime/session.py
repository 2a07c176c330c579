"""One ONNX graph, run on PyTorch tensors without copying them."""

from __future__ import annotations

import contextlib
import functools
import json
import tempfile
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ortgrad.errors import OrtgradError, UnsupportedError
from ortgrad.runtime import cuda
from ortgrad.runtime.allocation import Allocator
from ortgrad.runtime.lowered import Lowered, Needs
from ortgrad.runtime.ort import guarded, load, native, ort, session_options, share_cpu_arena
from ortgrad.runtime.threads import torch_thread_pauser
from ortgrad.torch_internals import from_dlpack, to_dlpack

__all__ = ["Lowered", "RunError", "Session"]


class RunError(OrtgradError):
    """ONNX Runtime failed while it ran a graph."""


class Session:
    """For a graph that was lowered for a GPU, calling the class gives a `CudaSession`."""

    def __new__(cls, graph: Lowered, *_: Any) -> Session:
        return super().__new__(CudaSession if graph.needs else cls)

    def __init__(
        self, graph: Lowered, device: torch.device, output_devices: Sequence[torch.device]
    ) -> None:
        self.device, self.model, self.sources = device, graph.model, graph.sources
        self._inputs, self._outputs, self._flags = graph.inputs, graph.outputs, graph.flags
        self._devices = [_ort_device(where) for where in output_devices]
        self._small = graph.small
        self._threads = 1 if graph.small or graph.needs else torch.get_num_threads()
        self._vector, self._options = native().OrtValueVector, ort().RunOptions()
        self._flagged = _takes_bool_flag()
        self._opened: dict[Hashable, Any] = {}
        self._profile_prefix = ""
        self._open(self._settings())

    def __call__(self, tensors: Iterable[torch.Tensor], held: Any = ()) -> list[torch.Tensor]:
        """Run on `held`, values that an earlier run kept in ONNX Runtime, and then `tensors`."""
        fetches = self.run(tensors, held)
        results = fetches.to_dlpacks(from_dlpack)
        for position in self._flags:
            results[position] = results[position].view(torch.bool)
        return results

    def run_and_hold(self, tensors: Iterable[torch.Tensor], count: int) -> tuple[list[Any], Any]:
        """The first `count` outputs as tensors. The rest are spared the trip to PyTorch."""
        fetches = self.run(tensors)
        results = list(map(from_dlpack, map(fetches.dlpack_at, range(count))))
        for position in self._flags:
            if position < count:
                results[position] = results[position].view(torch.bool)
        return results, list(map(fetches.__getitem__, range(count, len(self._outputs))))

    def hold(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Values that share the memory of contiguous tensors, to pass as `held` or `targets`."""
        values = self._vector()
        self._push(values, tensors)
        return list(map(values.__getitem__, range(len(tensors))))

    def run_into(self, targets: Any, tensors: Iterable[torch.Tensor], held: Any) -> list[Any]:
        """Write the first outputs into `targets`, and return the others."""
        fetches, rest = self.run(tensors, held, targets), range(len(targets), len(self._outputs))
        results = map(from_dlpack, map(fetches.dlpack_at, rest))
        pairs = zip(rest, results, strict=True)
        return [y.view(torch.bool) if i in self._flags else y for i, y in pairs]

    @functools.cached_property
    def _blank(self) -> Any:
        """An output that was never made, which stands for one that the run allocates."""
        self._binding = native().SessionIOBinding(next(iter(self._opened.values())))
        self._binding.bind_output(self._outputs[0], self._devices[0])
        return self._binding.get_outputs()[0]

    def run(self, tensors: Iterable[torch.Tensor], held: Any = (), targets: Any = ()) -> Any:
        feeds, fetches = self._vector(), self._vector()
        for value in held:
            feeds.push_back(value)
        self._push(feeds, tensors)
        if targets:
            for value in (*targets, *[self._blank] * (len(self._outputs) - len(targets))):
                fetches.push_back(value)
        if self._threads > 1:
            torch_thread_pauser()()
        self._execute(self._opened.get(None) or self._open(None), feeds, fetches)
        return fetches

    def _push(self, vector: Any, tensors: Iterable[torch.Tensor]) -> None:
        push = vector.push_back
        if self._flagged:
            for tensor in tensors:
                flag = tensor.dtype == torch.bool
                push(to_dlpack((tensor.view(torch.uint8) if flag else tensor).contiguous()), flag)
        else:
            for tensor in tensors:
                push(dlpack_tensor=to_dlpack(tensor.contiguous()))  # By name, it is twice as fast.

    def _execute(self, session: Any, feeds: Any, fetches: Any) -> None:
        try:
            session.run_with_ortvaluevector(
                self._options, self._inputs, feeds, self._outputs, fetches, self._devices
            )
        except Exception as error:
            where = f" in {culprit}" if (culprit := self._blame(error)) else ""
            raise RunError(f"ONNX Runtime failed{where}: {error}") from None

    @contextlib.contextmanager
    def profiled(self, label: str) -> Iterator[list[dict[str, Any]]]:
        """Run under ONNX Runtime's profiler, whose events fill the list when the block ends.

        PyTorch's profiler sees each run as `label`.
        """
        run, usual = self.run, self._opened
        events: list[dict[str, Any]] = []

        def labelled(*args: Any) -> Any:
            with torch.profiler.record_function(label):
                return run(*args)

        with tempfile.TemporaryDirectory() as folder:
            self._opened, self._profile_prefix = {}, str(Path(folder, "profile"))
            vars(self)["run"] = labelled
            try:
                yield events
            finally:
                files = [session.end_profiling() for session in self._opened.values()]
                self._opened, self._profile_prefix = usual, ""
                del vars(self)["run"]
            events += [event for file in files for event in json.loads(Path(file).read_bytes())]

    def _settings(self) -> Any:
        """What a session must have been opened with, to serve the present call."""
        return None

    def _open(self, settings: Any) -> Any:
        options = session_options(self._threads)
        options.enable_mem_pattern = self._small  # It saves calls to the allocator, but not memory.
        options.enable_mem_reuse = self._small  # A buffer that is planned for reuse stays alive.
        options.execution_order = ort().ExecutionOrder.PRIORITY_BASED  # The graph's own order.
        if self._profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, self._profile_prefix
        try:
            self._opened[settings] = self._load(options, settings)._sess
        except OrtgradError:
            raise
        except Exception as error:
            raise UnsupportedError(
                f"ONNX Runtime refuses it ({error})", self._blame(error)
            ) from None
        return self._opened[settings]

    def _load(self, options: Any, settings: Any) -> Any:
        share_cpu_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        return load(self.model, self.device, options)

    def _blame(self, error: Exception) -> Any:
        """The source of the node that ONNX Runtime's message names."""
        named = [name for name in self.sources if name in str(error)]
        return self.sources[max(named, key=len)] if named else None


class CudaSession(Session):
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

    def __call__(self, tensors: Iterable[torch.Tensor], held: Any = ()) -> list[torch.Tensor]:
        made, fetches = self.run(tensors, held)
        return self._tensors(made, fetches, range(self._count))

    def run_and_hold(self, tensors: Iterable[torch.Tensor], count: int) -> tuple[list[Any], Any]:
        made, fetches = self.run(tensors)
        held = list(map(fetches.__getitem__, range(count, self._count)))
        return self._tensors(made, fetches, range(count)), held

    def run_into(self, targets: Any, tensors: Iterable[torch.Tensor], held: Any) -> list[Any]:
        made, fetches = self.run(tensors, held, targets)
        return self._tensors(made, fetches, range(len(targets), self._count))

    def run(self, tensors: Iterable[torch.Tensor], held: Any = (), targets: Any = ()) -> Any:
        feeds, fetches = self._vector(), self._vector()
        for value in held:
            feeds.push_back(value)
        self._push(feeds, tensors)
        made: list[Any] = self._allocate(feeds, skip=len(targets))
        for value in targets:
            fetches.push_back(value)
        for tensor in made[len(targets) :]:
            if tensor is None:
                fetches.push_back(self._blank)
            else:
                self._push(fetches, (tensor,))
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
        return made, fetches

    def _tensors(self, made: list[Any], fetches: Any, positions: range) -> list[torch.Tensor]:
        return [self._adopted(fetches, i) if made[i] is None else made[i] for i in positions]

    def _adopted(self, fetches: Any, position: int) -> torch.Tensor:
        """A copy, since `record_stream` protects only memory that is PyTorch's own."""
        tensor = from_dlpack(fetches.dlpack_at(position))
        return (tensor.view(torch.bool) if position in self._flags else tensor).clone()

    def _settings(self) -> cuda.Settings:
        return cuda.Settings.current(self.device, self._needs.products)

    def _load(self, options: Any, settings: cuda.Settings) -> Any:
        if self._needs.unordered and torch.are_deterministic_algorithms_enabled():
            reason = "on a GPU, ONNX Runtime has no deterministic kernel for it"
            raise UnsupportedError(reason, self.sources[self._needs.unordered])
        options.use_deterministic_compute = settings.deterministic
        if cuda.shares_arena(self.device, settings.stream):
            options.add_session_config_entry("session.use_env_allocators", "1")
        return load(self.model, self.device, options, settings.provider_options())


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
