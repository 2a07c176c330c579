"""One ONNX graph, run on PyTorch tensors without copying them."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch

from ortgrad.errors import OrtgradError, Source, UnsupportedError
from ortgrad.graph.values import IR_VERSION, source
from ortgrad.runtime.ort import native, ort, provider, share_cpu_arena
from ortgrad.runtime.threads import torch_thread_pauser
from ortgrad.torch_internals import from_dlpack, to_dlpack

_SMALL_TENSOR = 2**14


class RunError(OrtgradError):
    """ONNX Runtime failed while it ran a graph."""


class Lowered(NamedTuple):
    """A graph that is ready for ONNX Runtime, as plain data."""

    model: bytes
    inputs: list[str]
    outputs: list[str]
    flags: list[int]  # The outputs that are bool.
    small: bool
    sources: dict[str, Source]  # By node name.

    @classmethod
    def of(cls, graph: ir.Graph) -> Lowered:
        small = _is_small(graph)
        # Short names need no allocation, and each call copies and hashes them all.
        for number, value in enumerate((*graph.inputs, *graph.outputs)):
            value.name = f"v{number}"
        # Inner shapes stay out: ONNX Runtime would share buffers on the strength of their names.
        for value in (value for node in graph for value in node.outputs):
            value.shape = None
        return cls(
            ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)).SerializeToString(),
            [str(value.name) for value in graph.inputs],
            [str(value.name) for value in graph.outputs],
            [i for i, value in enumerate(graph.outputs) if value.dtype == ir.DataType.BOOL],
            small,
            {str(node.name): source(node) for node in graph.all_nodes()},
        )


class Session:
    def __init__(
        self, graph: Lowered, device: torch.device, output_devices: Sequence[torch.device]
    ) -> None:
        self.device = device
        self.model, self._inputs, self._outputs, self._flags, self._small, self.sources = graph
        self._devices = [_ort_device(where) for where in output_devices]
        self._threads = 1 if self._small else torch.get_num_threads()
        self._vector, self._options = native().OrtValueVector, ort().RunOptions()
        self._flagged, self._on_cpu = _takes_bool_flag(), device.type == "cpu"
        self._by_stream: dict[int, Any] = {}
        self._profile_prefix = ""
        self._open(0 if self._on_cpu else self._stream())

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

    def run(self, tensors: Iterable[torch.Tensor], held: Any = ()) -> Any:
        feeds, fetches = self._vector(), self._vector()
        push = feeds.push_back
        for value in held:
            push(value)
        if self._flagged:
            for tensor in tensors:
                flag = tensor.dtype == torch.bool
                push(to_dlpack((tensor.view(torch.uint8) if flag else tensor).contiguous()), flag)
        else:
            for tensor in tensors:
                push(dlpack_tensor=to_dlpack(tensor.contiguous()))  # By name, it is twice as fast.
        stream = 0 if self._on_cpu else self._stream()
        session = self._by_stream.get(stream) or self._open(stream)
        if self._threads > 1 and self._on_cpu:
            torch_thread_pauser()()
        try:
            session.run_with_ortvaluevector(
                self._options, self._inputs, feeds, self._outputs, fetches, self._devices
            )
        except Exception as error:
            where = f" in {culprit}" if (culprit := self._blame(error)) else ""
            raise RunError(f"ONNX Runtime failed{where}: {error}") from None
        return fetches

    @contextlib.contextmanager
    def profiled(self, label: str) -> Iterator[list[dict[str, Any]]]:
        """Run under ONNX Runtime's profiler, whose events fill the list when the block ends.

        PyTorch's profiler sees each run as `label`.
        """
        run, usual = self.run, self._by_stream
        events: list[dict[str, Any]] = []

        def labelled(*args: Any) -> Any:
            with torch.profiler.record_function(label):
                return run(*args)

        with tempfile.TemporaryDirectory() as folder:
            self._by_stream, self._profile_prefix = {}, str(Path(folder, "profile"))
            vars(self)["run"] = labelled
            try:
                yield events
            finally:
                files = [session.end_profiling() for session in self._by_stream.values()]
                self._by_stream, self._profile_prefix = usual, ""
                del vars(self)["run"]
            events += [event for file in files for event in json.loads(Path(file).read_bytes())]

    def _stream(self) -> int:
        # ONNX Runtime ignores 0, PyTorch's default stream. CUDA knows that stream as 1 too.
        return torch.cuda.current_stream(self.device).cuda_stream or 1

    def _open(self, stream: int) -> Any:
        name = provider(self.device)
        settings = {} if self._on_cpu else _cuda_settings(self.device, stream)
        options = _session_options(self._threads)
        options.enable_mem_pattern = self._small  # It saves calls to the allocator, but not memory.
        if self._profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, self._profile_prefix
        try:
            session = ort().InferenceSession(
                self.model, options, [name], [settings], enable_fallback=False
            )
        except Exception as error:
            raise UnsupportedError(
                f"ONNX Runtime refuses it ({error})", self._blame(error)
            ) from None
        if name not in session.get_providers():
            raise OrtgradError(
                f"ONNX Runtime could not start its {name}, most often because CUDA or cuDNN "
                "libraries are missing. Run `pip install 'onnxruntime-gpu[cuda,cudnn]'`."
            )
        self._by_stream[stream] = session._sess
        return session._sess

    def _blame(self, error: Exception) -> Any:
        """The source of the node that ONNX Runtime's message names."""
        named = [name for name in self.sources if name in str(error)]
        return self.sources[max(named, key=len)] if named else None


def _is_small(graph: ir.Graph) -> bool:
    """Whether every node is done before a second thread could be woken to share it."""
    for node in graph.all_nodes():
        shapes = [value.shape for value in (*node.inputs, *node.outputs) if value is not None]
        if not all(shape is not None and shape.is_static() for shape in shapes):
            return False
        sizes = [math.prod(shape.numpy()) for shape in shapes if shape is not None]
        if max(sizes) > _SMALL_TENSOR or node.op_type in ("Conv", "Scan", "Loop"):
            return False
    return True


def _session_options(threads: int) -> Any:
    share_cpu_arena()
    options = ort().SessionOptions()
    # Its rewrites are made for inference: some change results, and they need constant weights.
    options.graph_optimization_level = ort().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Errors reach the user as exceptions.
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _cuda_settings(device: torch.device, stream: int) -> dict[str, str]:
    return {
        "device_id": str(device.index or 0),
        "has_user_compute_stream": "1",
        "user_compute_stream": str(stream),
        "use_tf32": str(int(torch.get_float32_matmul_precision() != "highest")),
        "cudnn_conv_algo_search": "EXHAUSTIVE" if torch.backends.cudnn.benchmark else "HEURISTIC",
    }


def _ort_device(device: torch.device) -> Any:
    kind = native().OrtDevice
    return kind(getattr(kind, device.type)(), kind.default_memory(), device.index or 0)


@functools.cache
def _takes_bool_flag() -> bool:
    """Older builds take a bool tensor as uint8, with a flag."""
    return "is_bool_tensor" in (native().OrtValueVector.push_back.__doc__ or "")
