"""Importing ONNX Runtime, and asking the installed build what it can do."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Mapping
from types import ModuleType

import torch

from ortgrad.errors import OrtgradError

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_REINSTALL_FOR_GPU = (
    "Run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu`."
)


@functools.cache
def ort() -> ModuleType:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        if error.name != "onnxruntime":
            raise
        raise OrtgradError(
            "ONNX Runtime is not installed. Run `pip install onnxruntime` (the [cpu] extra), or "
            "`pip install onnxruntime-gpu` (the [gpu] extra) to train on CUDA."
        ) from None
    return onnxruntime


def native() -> ModuleType:
    """The binding under the Python wrappers, whose checks would cost more than a small model."""
    return ort().capi._pybind_state


def provider(device: torch.device) -> str:
    name = PROVIDERS[device.type]
    if name not in ort().get_available_providers():
        raise OrtgradError(
            f"The tensors are on {device}, but this ONNX Runtime has no {name}. "
            + _REINSTALL_FOR_GPU
        )
    return name


@functools.cache
def share_cpu_arena() -> None:
    """Give our sessions one pool of memory, in place of one each. Other sessions ignore it."""
    module = ort()
    kind, memory = module.OrtAllocatorType.ORT_ARENA_ALLOCATOR, module.OrtMemType.DEFAULT
    with contextlib.suppress(RuntimeError):  # The application has registered its own.
        module.create_and_register_allocator(
            module.OrtMemoryInfo("Cpu", kind, 0, memory), module.OrtArenaCfg(0, -1, -1, -1)
        )


@functools.cache
def _kernels() -> dict[tuple[str, str, str], list[tuple[range, dict[str, list[str]]]]]:
    table = defaultdict(list)
    for kernel in native().get_all_opkernel_def():
        first, last = kernel.version_range
        key = kernel.provider, kernel.domain, kernel.op_name
        table[key].append((range(first, last + 1), kernel.type_constraints))
    return table


def has_kernel(
    device: torch.device, domain: str, op_type: str, version: int, types: Mapping[str, str]
) -> bool:
    """Whether the operator runs with these types, such as `{"T": "tensor(float)"}`.

    On a GPU the CPU's kernels count too, since ONNX Runtime moves such a node there itself.
    """
    return any(
        version in versions and all(types[name] in allowed.get(name, types[name]) for name in types)
        for name in {provider(device), PROVIDERS["cpu"]}
        for versions, allowed in _kernels().get((name, domain, op_type), ())
    )
