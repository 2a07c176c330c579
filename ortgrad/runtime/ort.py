"""Importing ONNX Runtime, and loading a model on the provider that was asked for."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util
import inspect
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx.parser

from ortgrad.errors import OrtgradError

if TYPE_CHECKING:  # `Trainer` and the commands use this module where there is no PyTorch.
    import torch

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
# Each of these packages installs the same `onnxruntime` folder.
_BUILDS = (
    "onnxruntime", "onnxruntime-gpu", "onnxruntime-training", "onnxruntime-training-cpu",
    "onnxruntime-directml", "onnxruntime-openvino", "onnxruntime-qnn", "onnxruntime-rocm",
)  # fmt: skip
_WITH_LIBRARIES = "'onnxruntime-gpu[cuda,cudnn]'"
_WARNINGS, _ERRORS = 2, 3
# ONNX Runtime 1.32 looks for cuDNN only when a node needs it, so the trial has a pool.
_TRIAL = """<ir_version: 10, opset_import: ["": 20]>
    g (float[1, 1, 2] x) => (float[1, 1, 1] y) { y = GlobalAveragePool(x) }"""


@functools.cache
def ort() -> ModuleType:
    try:
        import onnxruntime
        from onnxruntime import InferenceSession  # noqa: F401
    except (ImportError, AttributeError) as error:
        if builds := installed_builds():  # Removing one of two builds breaks the other.
            raise OrtgradError(
                f"ONNX Runtime cannot be imported ({error}). {reinstall(builds[-1])}"
            ) from error
        raise OrtgradError(
            "ONNX Runtime is not installed. Run `pip install onnxruntime` (the [cpu] extra), or "
            "`pip install onnxruntime-gpu` (the [gpu] extra) to train on CUDA."
        ) from None
    if sys.modules.get("torch"):
        _restore_checkpoint()
    return onnxruntime


def _restore_checkpoint() -> None:
    """Importing the training build wraps PyTorch's `checkpoint`, which hides it from Dynamo."""
    import torch.utils.checkpoint

    module = torch.utils.checkpoint
    while (wrapper := module.checkpoint).__module__.startswith("onnxruntime."):
        module.checkpoint = inspect.getclosurevars(wrapper).nonlocals["original_checkpoint"]
        torch.compiler.substitute_in_graph(wrapper)(_checkpoint)  # Code may have imported it.


def _checkpoint(function: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    return torch.utils.checkpoint.checkpoint(function, *args, **kwargs)


def native() -> ModuleType:
    """The pybind module. The Python wrappers' checks take longer than a small model's run."""
    return ort().capi._pybind_state


def release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", ort().__version__)[:3]))


def installed_builds() -> list[str]:
    return [name for name in _BUILDS if any(importlib.metadata.distributions(name=name))]


def is_training_build() -> bool:
    folder = package_folder()
    return folder is not None and (folder / "training" / "ortmodule").is_dir()


def package_folder() -> Path | None:
    """The `onnxruntime` folder. It is not imported, since that would start its telemetry."""
    spec = importlib.util.find_spec("onnxruntime")
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def build_identity() -> list[tuple[str, int, int]]:
    """A fingerprint of the installed build and release, for the cache's key."""
    files = sorted((package_folder() or Path()).glob("capi/*onnxruntime*"))
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def reinstall(wanted: str) -> str:
    builds = installed_builds()
    clash = f"{' and '.join(builds)} are installed over each other. " * (len(builds) > 1)
    removal = f"pip uninstall -y {' '.join(builds or ['onnxruntime'])}"
    return f"{clash}Run `{removal} && pip install {wanted}`."


def provider(device: torch.device) -> str:
    name = PROVIDERS[device.type]
    if name not in ort().get_available_providers():
        raise OrtgradError(
            f"The tensors are on {device}, but this ONNX Runtime has no {name}. "
            + reinstall("onnxruntime-gpu")
        )
    return name


def session_options(threads: int = 1) -> Any:
    options = ort().SessionOptions()
    # The optimizer is made for inference: some rewrites change results, or need constant weights.
    options.graph_optimization_level = ort().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Errors reach the user as exceptions.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def load(
    model: bytes, device: torch.device, options: Any, settings: Mapping[str, str] | None = None
) -> Any:
    """An InferenceSession on the device's provider, never on another in its place."""
    name = provider(device)
    if device.type == "cpu":
        return ort().InferenceSession(model, options, [name], enable_fallback=False)
    with device_guard(device):
        start_cuda(device)
        return _load_on_cuda(model, device, options, settings or {})


def device_guard(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Restore the current device, which ONNX Runtime changes to load, run or free a session."""
    import torch

    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def start_cuda(device: torch.device) -> None:
    """Load the provider and NVIDIA's libraries, or say what is missing."""
    provider(device)
    refuse_capture()
    _try_cuda(device)


def refuse_capture() -> None:
    """A CUDA graph cannot hold a run, which uploads sizes from host memory that it then frees."""
    import torch

    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise OrtgradError(
            "ortgrad cannot run while a CUDA graph is being captured, since a replay would not "
            "repeat its work on the host. Call it outside `torch.cuda.graph`, or capture the "
            "module that it wraps."
        )


def _load_on_cuda(
    model: bytes, device: torch.device, options: Any, settings: Mapping[str, str]
) -> Any:
    with contextlib.ExitStack() as stack:
        if device.index:
            settings = {**settings, "device_id": str(device.index)}
            # With that option, ONNX Runtime 1.32 warns of a missing plugin that it does not need.
            ort().set_default_logger_severity(_ERRORS)
            stack.callback(ort().set_default_logger_severity, _WARNINGS)
        chosen = [(PROVIDERS["cuda"], dict(settings))]
        session = ort().InferenceSession(model, options, chosen, enable_fallback=False)
    session.disable_fallback()  # ONNX Runtime 1.22 ignores that keyword.
    if PROVIDERS["cuda"] not in session.get_providers():
        raise RuntimeError("it chose the CPU instead")
    return session


@functools.cache
def _try_cuda(device: torch.device) -> None:
    """Run a tiny model, since missing libraries only make ONNX Runtime log and use the CPU."""
    import torch

    model, detail = onnx.parser.parse_model(_TRIAL).SerializeToString(), ""
    for retry in (False, True):
        try:
            if retry and hasattr(ort(), "preload_dlls"):  # It finds NVIDIA's own wheels.
                ort().preload_dlls()
            session = _load_on_cuda(model, device, session_options(), {})
            session.run(None, {"x": np.zeros((1, 1, 2), np.float32)})
            return
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            detail = f" ({error})"
    built_for = getattr(ort(), "cuda_version", None) or "?"
    crowded = len(installed_builds()) > 1
    raise OrtgradError(
        f"ONNX Runtime could not start its {PROVIDERS['cuda']} on {device}{detail}, most often "
        f"because CUDA or cuDNN libraries are missing. It is built for CUDA {built_for}, and "
        f"PyTorch for CUDA {torch.version.cuda}. "
        + (reinstall(_WITH_LIBRARIES) if crowded else f"Run `pip install {_WITH_LIBRARIES}`.")
    )


@functools.cache
def share_cpu_arena() -> None:
    """Give our sessions one pool of memory, in place of one each. Other sessions ignore it."""
    with contextlib.suppress(RuntimeError):  # The application has registered its own.
        ort().create_and_register_allocator(*arena("Cpu", 0))


def arena(kind: str, index: int) -> tuple[Any, Any]:
    """The memory info and the configuration that register an arena with default settings."""
    module = ort()
    allocator, memory = module.OrtAllocatorType.ORT_ARENA_ALLOCATOR, module.OrtMemType.DEFAULT
    return module.OrtMemoryInfo(kind, allocator, index, memory), module.OrtArenaCfg(0, -1, -1, -1)
