"""PyTorch's CUDA settings, as ONNX Runtime's."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.backends import cudnn

from ortgrad.runtime.ort import PROVIDERS, arena, guarded, ort
from ortgrad.torch_internals import assert_on_device

# ONNX Runtime takes 0, PyTorch's default stream, for "none". CUDA knows that stream as 1 too.
_DEFAULT_STREAM = 1
_arena_streams: dict[torch.device, int | None] = {}
_registering = threading.Lock()


class Settings(NamedTuple):
    """What ONNX Runtime fixes when a session opens, and PyTorch can change at any call."""

    stream: int
    tf32: bool
    benchmark: bool
    deterministic: bool

    @classmethod
    def current(cls, device: torch.device, products: Sequence[str]) -> Settings:
        # One switch covers all of a graph's products, so the strictest of them decides.
        tf32 = all(_precision(kind) == "tf32" for kind in products)
        stream = torch.cuda.current_stream(device).cuda_stream or _DEFAULT_STREAM
        deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        return cls(stream, tf32 and bool(products), cudnn.benchmark, deterministic)

    def provider_options(self) -> dict[str, str]:
        return {
            "has_user_compute_stream": "1",
            "user_compute_stream": str(self.stream),
            "use_tf32": str(int(self.tf32)),
            "cudnn_conv_algo_search": "EXHAUSTIVE" if self.benchmark else "HEURISTIC",
        }


def _precision(kind: str) -> str:
    owner = torch.backends.cuda.matmul if kind == "matmul" else getattr(cudnn, kind)
    return owner.fp32_precision


def shares_arena(device: torch.device, stream: int) -> bool:
    """Whether sessions on this stream take their scratch memory from the device's one arena.

    It belongs to the first stream that asks. A run frees memory before its kernels have finished,
    so only later work on the same stream can safely reuse it.
    """
    with _registering, guarded(device):
        if device not in _arena_streams:
            memory, settings = arena("Cuda", device.index or 0)
            try:
                ort().create_and_register_allocator_v2(PROVIDERS["cuda"], memory, {}, settings)
                _arena_streams[device] = stream
            except RuntimeError:  # The application has registered its own, for its own streams.
                _arena_streams[device] = None
        return _arena_streams[device] == stream


def assert_indices(in_range: torch.Tensor) -> None:
    """Fail as PyTorch's own kernels do: by an assertion on the device, which needs no wait."""
    assert_on_device(in_range, "ortgrad: an index is out of range")
