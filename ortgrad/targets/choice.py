"""Choosing the target for a device."""

from __future__ import annotations

import torch

from ortgrad.kernels.codegen.processor import host_variants
from ortgrad.runtime import bridge
from ortgrad.runtime.gpu import gpu_of
from ortgrad.targets.cpu.target import GeneratedCpu, StandardCpu
from ortgrad.targets.cuda.generated import GeneratedCuda
from ortgrad.targets.cuda.target import Cuda
from ortgrad.targets.devices import DeviceTarget


def target_for(device: torch.device, kernels: str) -> DeviceTarget:
    """The target with the requested kernels, or the standard one if none can be generated."""
    generated = kernels == "generated"
    if device.type == "cpu" and generated and not bridge.obstacle():
        return GeneratedCpu(host_variants()[0])
    if device.type == "cuda" and generated and not gpu_of(device).obstacle():
        return GeneratedCuda(gpu_of(device))
    target = StandardCpu() if device.type == "cpu" else Cuda(device)
    if generated:
        target.obstacle = bridge.obstacle() if device.type == "cpu" else gpu_of(device).obstacle()
    return target
