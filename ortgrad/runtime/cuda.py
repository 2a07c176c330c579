"""Translating PyTorch's CUDA settings into the options of ONNX Runtime's CUDA provider."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.backends import cudnn

from ortgrad.errors import UnsupportedError
from ortgrad.kernels.launch import ALIGNMENT
from ortgrad.runtime.lowered import HALF_PRODUCT, Lowered
from ortgrad.torch_internals import assert_on_device

# PyTorch's default stream is 0, which ONNX Runtime reads as "no stream". 1 is CUDA's alias for it.
_DEFAULT_STREAM = 1


class Settings(NamedTuple):
    """Settings that are fixed when a session opens, though PyTorch's can change at any call."""

    stream: int
    tf32: bool  # When it is off, the provider denies cuDNN tensor cores even for float16.
    deterministic: bool

    @classmethod
    def current(cls, device: torch.device, products: Sequence[str]) -> Settings:
        # One switch covers all of a graph's products, so the strictest of them decides.
        tf32 = bool(products) and all(map(_allows_tf32, products))
        stream = torch.cuda.current_stream(device).cuda_stream or _DEFAULT_STREAM
        deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        return cls(stream, tf32, deterministic)

    def provider_options(self) -> dict[str, str]:
        return {
            "has_user_compute_stream": "1",
            "user_compute_stream": str(self.stream),
            "use_tf32": str(int(self.tf32)),
            "cudnn_conv_algo_search": "HEURISTIC",
            # If the session has its own arena, that would otherwise double each time it grows.
            "arena_extend_strategy": "kSameAsRequested",
        }


def _allows_tf32(kind: str) -> bool:
    if kind == HALF_PRODUCT:
        return True
    owner = torch.backends.cuda.matmul if kind == "matmul" else getattr(cudnn, kind)
    return owner.fp32_precision == "tf32"


def check_flags(graph: Lowered) -> None:
    """Refuse a graph that cannot obey PyTorch's deterministic or benchmark flags."""
    needs, ordered = graph.needs, torch.are_deterministic_algorithms_enabled()
    if needs.unordered and ordered:
        reason = "on a GPU, ONNX Runtime has no deterministic kernel for it"
        raise UnsupportedError(reason, graph.sources[needs.unordered])
    if needs.convolutions and (ordered or cudnn.deterministic):
        reason = "ONNX Runtime cannot keep cuDNN to deterministic convolutions"
        raise UnsupportedError(reason, graph.sources[needs.convolutions[0]])
    # A pool's gradient may use a Conv node too, but `cudnn.benchmark` does not apply to pools.
    for name in needs.convolutions if needs.convolutions and cudnn.benchmark else ():
        if "conv" in graph.sources[name].operator.lower():
            reason = "ONNX Runtime cannot time cuDNN's convolutions, as `cudnn.benchmark` asks"
            raise UnsupportedError(reason, graph.sources[name])


def is_aligned(x: torch.Tensor) -> bool:
    return not (x.is_cuda and x.data_ptr() % ALIGNMENT)


def assert_indices(in_range: torch.Tensor) -> None:
    """Fail as PyTorch's own kernels do: by an assertion on the device, which needs no wait."""
    assert_on_device(in_range, "ortgrad: an index is out of range")
