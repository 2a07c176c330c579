"""One ONNX graph, run on PyTorch tensors without copying them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from ortgrad.errors import OrtgradError, UnsupportedError
from ortgrad.graph.values import IR_VERSION, source
from ortgrad.runtime.ort import native, ort, provider, share_cpu_arena
from ortgrad.torch_internals import from_dlpack, to_dlpack


class RunError(OrtgradError):
    """ONNX Runtime failed while it ran a graph."""


class Session:
    def __init__(
        self, graph: ir.Graph, device: torch.device, output_devices: Sequence[torch.device]
    ) -> None:
        self.device = device
        self.model = _serialize(graph)
        self._inputs = [value.name for value in graph.inputs]
        self._outputs = [value.name for value in graph.outputs]
        self._devices = [_ort_device(where) for where in output_devices]
        self._flags = [i for i, v in enumerate(graph.outputs) if v.dtype == ir.DataType.BOOL]
        self._sources = {str(node.name): source(node) for node in graph.all_nodes()}
        self._threads = torch.get_num_threads()
        self._vector, self._options = native().OrtValueVector, ort().RunOptions()
        self._flagged, self._on_cpu = _takes_bool_flag(), device.type == "cpu"
        self._by_stream: dict[int, Any] = {}
        self._open(self._stream())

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
        results = [from_dlpack(fetches.dlpack_at(position)) for position in range(count)]
        for position in self._flags:
            if position < count:
                results[position] = results[position].view(torch.bool)
        return results, [fetches[position] for position in range(count, len(self._outputs))]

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
                push(to_dlpack(tensor if tensor.is_contiguous() else tensor.contiguous()))
        stream = self._stream()
        session = self._by_stream.get(stream) or self._open(stream)
        try:
            session.run_with_ortvaluevector(
                self._options, self._inputs, feeds, self._outputs, fetches, self._devices
            )
        except Exception as error:
            where = f" in {culprit}" if (culprit := self._blame(error)) else ""
            raise RunError(f"ONNX Runtime failed{where}: {error}") from None
        return fetches

    def _stream(self) -> int:
        if self._on_cpu:
            return 0
        # ONNX Runtime ignores 0, PyTorch's default stream. CUDA knows that stream as 1 too.
        return torch.cuda.current_stream(self.device).cuda_stream or 1

    def _open(self, stream: int) -> Any:
        name = provider(self.device)
        settings = {} if self._on_cpu else _cuda_settings(self.device, stream)
        options = _session_options(self._threads)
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
        named = [name for name in self._sources if name in str(error)]
        return self._sources[max(named, key=len)] if named else None


def _serialize(graph: ir.Graph) -> bytes:
    # Inner shapes stay out: ONNX Runtime would share buffers on the strength of their names.
    for node in graph:
        for value in node.outputs:
            value.shape = None
    return ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)).SerializeToString()


def _session_options(threads: int) -> Any:
    share_cpu_arena()
    options = ort().SessionOptions()
    # Its rewrites are made for inference: some change results, and they need constant weights.
    options.graph_optimization_level = ort().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = False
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
