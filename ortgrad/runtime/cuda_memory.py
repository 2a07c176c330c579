"""ONNX Runtime's scratch memory on a GPU, taken from PyTorch's caching allocator.

The two then share one pool, which `torch.cuda.empty_cache` frees. A block belongs to the current
stream, which is the one that a session runs on, so it can be freed while kernels are still queued.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from pathlib import Path

import torch

from ortgrad.kernels.codegen.compiler import addresses
from ortgrad.kernels.codegen.language import I32, I64, PTR, Module, Type
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.codegen.processor import code_obstacle, host_variants
from ortgrad.runtime.ort import PROVIDERS, arena, device_guard, ort, start_cuda

_registering = threading.Lock()


def uses_pytorch_allocator(device: torch.device) -> bool:
    """Whether sessions that ask for the environment's allocators get PyTorch's on this device."""
    with _registering:
        return _register(device)


def is_out_of_memory(error: Exception) -> bool:
    """ONNX Runtime has no such error type, so this matches the messages of both allocators."""
    return "Failed to allocate" in str(error) or "CUDAExternalAllocator::Alloc" in str(error)


@functools.cache
def _register(device: torch.device) -> bool:
    """The provider's options refuse an external allocator with a user's stream, but this works."""
    if code_obstacle():
        return False
    memory, settings = arena("Cuda", device.index or 0)
    with device_guard(device):
        start_cuda(device)
        try:
            ort().create_and_register_allocator_v2(PROVIDERS["cuda"], memory, _hooks(), settings)
        except RuntimeError:  # The application has registered its own, for its own streams.
            return False
    return True


@functools.cache
def _hooks() -> dict[str, str]:
    """The allocator's callbacks. A generated adapter gives PyTorch's the signature of malloc."""
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"))
    k = Module()
    raw_alloc = Pointer(k.variable("raw_alloc"), PTR)
    with k.function("setup", "void", function=PTR) as (function,):
        raw_alloc.store(function)
    with k.function("allocate", PTR, size=I64) as (size,):
        block = Pointer.on_stack(k, PTR, 1)
        block.store(k.constant(0, PTR))
        k.call(raw_alloc.load(), Type(I32), size, block.address)
        k.finish(block.load())
    setup, allocate = addresses(str(k), host_variants()[0], ["setup", "allocate"])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(setup)(
        library.aoti_torch_cuda_caching_allocator_raw_alloc
    )
    free = ctypes.cast(library.aoti_torch_cuda_caching_allocator_raw_delete, ctypes.c_void_p)
    return {"gpu_external_alloc": str(allocate), "gpu_external_free": str(free.value)}
