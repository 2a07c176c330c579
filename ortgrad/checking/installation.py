"""Whether this installation can train."""

from __future__ import annotations

import importlib.metadata
import platform
import tempfile
from typing import Any

from ortgrad.checking.result import CheckResult
from ortgrad.errors import OrtgradError

_LIBRARIES = ("ortgrad", "torch", "onnx", "onnx-ir", "onnxscript", "numpy", "llvmlite", "triton")
_CNN = """<ir_version: 10, opset_import: ["": 20]>
g (float[batch, 1, 8, 8] images) => (float[batch, 3] logits) {
    maps = Conv(images, filters)
    bounded = Tanh(maps)
    rows = Flatten(bounded)
    logits = MatMul(rows, head)
}"""


def examine() -> dict[str, Any]:
    """Versions, providers, a training step on each device, and the problems among them."""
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
    has_cuda, train = PROVIDERS["cuda"] in found["providers"], _train_module
    try:
        import torch
    except ModuleNotFoundError:
        train = _train_file
        found["notes"].append(
            "PyTorch is not installed. Everything on ONNX files works without it, except "
            "optimizers other than sgd, adam and adamw. ORTModule and TrainStep need it."
        )
    else:
        if torch.cuda.is_available() and not has_cuda:
            remedy = reinstall("onnxruntime-gpu")
            found["notes"].append(f"PyTorch sees a GPU that this ONNX Runtime cannot use. {remedy}")
        elif has_cuda and not torch.cuda.is_available():
            found["notes"].append("ONNX Runtime is built for CUDA, but PyTorch sees no GPU.")
            has_cuda = False
    for device in ["cpu", *["cuda"] * has_cuda]:
        try:
            found["steps"][device] = train(device)
        except Exception as error:  # Whatever broke, the rest is still worth reading.
            found["steps"][device] = None
            found["problems"].append(f"Training on {device} failed: {error}")
    return found


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _train_module(device: str) -> dict[str, Any]:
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
    return _outcome(before.item(), after.item(), result)


def _train_file(device: str) -> dict[str, Any]:
    import numpy as np
    import onnx.parser
    import onnx_ir as ir

    import ortgrad
    from ortgrad.checking.models import check_model

    random, model = np.random.default_rng(0), onnx.parser.parse_model(_CNN)
    for name, shape in {"filters": (4, 1, 3, 3), "head": (144, 3)}.items():
        data = random.normal(0, 0.1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    if not (result := check_model(ir.from_proto(model), {}, {}, ())):
        raise OrtgradError(str(result))
    batch = {"images": random.standard_normal((8, 1, 8, 8)), "target": random.integers(3, size=8)}
    with tempfile.TemporaryDirectory() as folder:
        optimizer = {"name": "sgd", "lr": 0.05}
        ortgrad.export_training(model, None, folder, optimizer=optimizer, loss="cross-entropy")
        trainer = ortgrad.Trainer(folder, device)
        return _outcome(trainer.step(batch), trainer.step(batch), result)


def _outcome(before: float, after: float, check: CheckResult) -> dict[str, Any]:
    if not after < before:
        raise OrtgradError(f"the loss went from {before:.3f} to {after:.3f}.")
    error = max(row.error for row in check.rows)
    return {
        "loss_before": before,
        "loss_after": after,
        "error": error,
        "reference": check.reference,
    }
