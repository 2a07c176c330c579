"""Whether this installation can train."""

from __future__ import annotations

import importlib.metadata
import platform
from typing import Any

from ortgrad.errors import OrtgradError

_LIBRARIES = ("ortgrad", "torch", "onnx", "onnx-ir", "onnxscript", "numpy")


def examine() -> dict[str, Any]:
    """Versions, providers, a training step on each device, and the problems among them."""
    import torch

    from ortgrad.runtime.ort import PROVIDERS, installed_builds, ort, reinstall

    builds = installed_builds()
    versions = {"Python": platform.python_version()}
    versions |= {name: _version(name) for name in (*_LIBRARIES, *builds)}
    found: dict[str, Any] = {"versions": versions, "providers": [], "steps": {}}
    found |= {"notes": [], "problems": []}
    try:
        found["providers"] = ort().get_available_providers()
    except OrtgradError as error:
        return found | {"problems": [str(error)]}
    if len(builds) > 1:
        found["problems"].append(reinstall(builds[-1]))
    on_cuda = torch.cuda.is_available(), PROVIDERS["cuda"] in found["providers"]
    if on_cuda == (True, False):
        remedy = reinstall("onnxruntime-gpu")
        found["notes"].append(f"PyTorch sees a GPU that this ONNX Runtime cannot use. {remedy}")
    elif on_cuda == (False, True):
        found["notes"].append("ONNX Runtime is built for CUDA, but PyTorch sees no GPU.")
    for device in ["cpu", *["cuda"] * all(on_cuda)]:
        try:
            found["steps"][device] = _train(device)
        except Exception as error:  # Whatever broke, the rest is still worth reading.
            found["steps"][device] = None
            found["problems"].append(f"Training on {device} failed: {error}")
    return found


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _train(device: str) -> dict[str, float]:
    import torch
    from torch import nn

    import ortgrad

    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()
    model = ortgrad.ORTModule(
        nn.Sequential(*layers, nn.Linear(144, 3)).to(device), fallback="never"
    )
    images, labels = torch.randn(8, 1, 8, 8, device=device), torch.randint(3, (8,), device=device)
    if not (result := ortgrad.check(model, images)):
        raise OrtgradError(str(result))
    before = nn.functional.cross_entropy(model(images), labels)
    before.backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    after = nn.functional.cross_entropy(model(images), labels)
    if not after < before:
        raise OrtgradError(f"the loss went from {before.item():.3f} to {after.item():.3f}.")
    error = max(row.error for row in result.rows)
    return {"loss_before": before.item(), "loss_after": after.item(), "error": error}
