"""Train PyTorch models on ONNX Runtime, with backward graphs built in standard ONNX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ortgrad import errors
from ortgrad.errors import FallbackWarning, OrtgradError, UnsupportedError

if TYPE_CHECKING:
    from ortgrad.checking.modules import check
    from ortgrad.engine.options import DebugOptions, LogLevel
    from ortgrad.export.differentiate import differentiate
    from ortgrad.export.export_gradients import export_gradients
    from ortgrad.export.export_training import export_training
    from ortgrad.export.for_webgpu import for_webgpu
    from ortgrad.export.load_state import load_state
    from ortgrad.export.lora.add import add_lora
    from ortgrad.export.lora.merge import merge_lora
    from ortgrad.gradients import register_gradient
    from ortgrad.module.train_step import TrainStep
    from ortgrad.module.wrapper import ORTModule
    from ortgrad.training.trainer import Trainer

__all__ = [
    "DebugOptions",
    "FallbackWarning",
    "LogLevel",
    "ORTModule",
    "OrtgradError",
    "TrainStep",
    "Trainer",
    "UnsupportedError",
    "add_lora",
    "check",
    "differentiate",
    "export_gradients",
    "export_training",
    "for_webgpu",
    "load_state",
    "merge_lora",
    "register_gradient",
]

# Loaded on first use, so that `differentiate` never pays for PyTorch or ONNX Runtime.
_LAZY_IMPORTS = {
    "DebugOptions": "ortgrad.engine.options",
    "LogLevel": "ortgrad.engine.options",
    "ORTModule": "ortgrad.module.wrapper",
    "TrainStep": "ortgrad.module.train_step",
    "Trainer": "ortgrad.training.trainer",
    "add_lora": "ortgrad.export.lora.add",
    "check": "ortgrad.checking.modules",
    "differentiate": "ortgrad.export.differentiate",
    "export_gradients": "ortgrad.export.export_gradients",
    "export_training": "ortgrad.export.export_training",
    "for_webgpu": "ortgrad.export.for_webgpu",
    "load_state": "ortgrad.export.load_state",
    "merge_lora": "ortgrad.export.lora.merge",
    "register_gradient": "ortgrad.gradients",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'ortgrad' has no attribute {name!r}")
    with errors.needs_torch(f"ortgrad.{name}"):
        globals()[name] = getattr(import_module(_LAZY_IMPORTS[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
