"""Choosing the target for a device."""

from __future__ import annotations

import torch

from ortgrad.kernels.processor import host_variants
from ortgrad.runtime import bridge
from ortgrad.targets.cpu.target import GeneratedCpu, StandardCpu
from ortgrad.targets.cuda.target import Cuda
from ortgrad.targets.devices import DeviceTarget


def target_for(device: torch.device, kernels: str) -> DeviceTarget:
    generated = kernels == "generated"
    if device.type == "cpu" and generated and not bridge.obstacle():
        return GeneratedCpu(host_variants()[0])
    target = StandardCpu() if device.type == "cpu" else Cuda(device)
    if generated:
        target.obstacle = bridge.obstacle() if device.type == "cpu" else "they are only for the CPU"
    return target
