"""Loading and launching Triton kernels through NVIDIA's driver, on PyTorch's current stream."""

from __future__ import annotations

import base64
import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ortgrad.errors import OrtgradError
from ortgrad.kernels.codegen.compiler import addresses
from ortgrad.kernels.codegen.kernel import ENTRY, Outcome, Slot
from ortgrad.kernels.codegen.processor import code_obstacle, host_variants
from ortgrad.kernels.launch import Launch, host_source
from ortgrad.kernels.triton import compiler
from ortgrad.kernels.triton.kernel import Source
from ortgrad.runtime.c_api import Handle
from ortgrad.runtime.ort import PROVIDERS
from ortgrad.runtime.session import RunError

_OLDEST_CAPABILITY = 75  # Triton 3.6 compiles for no earlier one.
_MOST_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_USUAL_SHARED_BYTES = 48 * 1024
_Int = ctypes.c_int64


class Gpu:
    provider = PROVIDERS["cuda"]

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._functions: dict[str, int] = {}

    @functools.cached_property
    def capability(self) -> int:
        major, minor = torch.cuda.get_device_capability(self.device)
        return 10 * major + minor

    def obstacle(self) -> str:
        """Why this GPU cannot run Triton kernels, or "" if it can."""
        if sys.platform != "linux":
            return "they are not generated for this operating system"
        if torch.version.cuda is None:
            return "they are only for NVIDIA's GPUs"
        if self.capability < _OLDEST_CAPABILITY:
            return "this GPU is too old for Triton"
        return compiler.obstacle() or code_obstacle()

    @functools.cached_property
    def identity(self) -> Any:
        """The cache's key for kernels: the GPU's model, the driver and Triton's version."""
        _driver("cuDriverGetVersion", ctypes.byref(version := ctypes.c_int()))
        name = torch.cuda.get_device_name(self.device)
        return name, self.capability, version.value, compiler.version()

    def current_stream(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which another thread uses this device and this thread's current stream."""
        return _on_stream(torch.cuda.current_stream(self.device))

    def compile(self, source: Source) -> compiler.Binary:
        return compiler.binary(source, self.capability)

    def queue(self, launch: Launch) -> ctypes.Array:
        """The launch function, the kernel and the stream, for `Slot.QUEUE`."""
        if launch.binary not in self._functions:
            self._functions[launch.binary] = self._load(launch)
        launcher = ctypes.cast(_library().cuLaunchKernel, Handle)
        stream = torch.cuda.current_stream(self.device).cuda_stream
        return (Handle * 3)(launcher, self._functions[launch.binary], stream)

    def _load(self, launch: Launch) -> int:
        """Load the kernel's binary, for the life of the process."""
        module, function = Handle(), Handle()
        with self._context():
            _driver("cuModuleLoadData", ctypes.byref(module), base64.b64decode(launch.binary))
            _driver("cuModuleGetFunction", ctypes.byref(function), module, ENTRY.encode())
            if launch.shared_bytes > _USUAL_SHARED_BYTES:
                _driver("cuFuncSetAttribute", function, _MOST_SHARED_BYTES, launch.shared_bytes)
        return function.value or 0

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        """Enter the device's primary context. A thread has no context until it first uses CUDA."""
        device, context = ctypes.c_int(), Handle()
        _driver("cuInit", 0)
        _driver("cuDeviceGet", ctypes.byref(device), self.device.index or 0)
        _driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        _driver("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            _driver("cuCtxPopCurrent_v2", ctypes.byref(context))

    def run(
        self,
        launch: Launch,
        variables: Sequence[int],
        inputs: Sequence[torch.Tensor],
        allocate: Callable[[int, list[int]], torch.Tensor],
    ) -> list[torch.Tensor]:
        """Launch one kernel with the same host code that a graph uses, but with no ONNX Runtime.

        `allocate` makes an output from its position and shape.
        """
        outputs: list[torch.Tensor] = []
        errors: list[BaseException] = []
        table = (Handle * len(Slot))()

        @ctypes.CFUNCTYPE(Handle, Handle, _Int, ctypes.POINTER(_Int), _Int)
        def output(_: int, position: int, sizes: Any, rank: int) -> int:
            try:
                outputs.append(allocate(position, sizes[:rank]))
            except BaseException as error:  # Exceptions cannot unwind generated code.
                errors.append(error)
                table[Slot.STATUS] = 1
                return 0
            return outputs[-1].data_ptr()

        count = ctypes.CFUNCTYPE(_Int, Handle, _Int)(lambda _, i: inputs[i - 1].numel())
        sizes, queue = (_Int * len(variables))(*variables), self.queue(launch)
        data = (Handle * (len(inputs) + 1))(
            ctypes.addressof(sizes), *(x.data_ptr() for x in inputs)
        )
        given = {Slot.INPUTS: data, Slot.OUTPUT: output, Slot.COUNT: count, Slot.QUEUE: queue}
        for slot, entry in given.items():
            table[slot] = ctypes.cast(entry, Handle)
        with self._context():
            outcome = Outcome(ctypes.CFUNCTYPE(ctypes.c_int, Handle)(host_code(launch))(table))
        if errors:
            raise errors[0]
        if outcome is not Outcome.DONE:
            raise RunError(f"a generated kernel failed: {outcome.name.lower().replace('_', ' ')}")
        return outputs


gpu_of = functools.cache(Gpu)


@contextlib.contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def host_code(launch: Launch) -> int:
    """The address of the generated host function that launches a kernel."""
    return addresses(host_source(launch), host_variants()[0], [ENTRY])[0]


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _driver(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        _library().cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
        raise OrtgradError(f"{name} failed: {(text.value or b'unknown error').decode()}")
