"""The wrapper's options. The debugging ones match those of onnxruntime-training's ORTModule."""

from __future__ import annotations

import enum
import os
from dataclasses import dataclass, field
from typing import Literal

Kernels = Literal["generated", "standard"]


class LogLevel(enum.IntEnum):
    """From the most verbose to the least: VERBOSE, DEVINFO, INFO, WARNING, ERROR and FATAL."""

    VERBOSE = 0
    DEVINFO = 1
    INFO = 2
    WARNING = 3
    ERROR = 4
    FATAL = 5


class DebugOptions:
    """What a wrapper logs, and which files it saves.

    Args:
        log_level: INFO and below print a line for each compilation, and DEVINFO and below one for
            each ONNX graph. `ORTMODULE_LOG_LEVEL` overrides it. No level hides a FallbackWarning.
        save_onnx: whether to save each ONNX graph as a file.
        onnx_prefix: the start of those files' names. Required with `save_onnx`.
        save_path: their folder, or the current one. `ORTMODULE_SAVE_ONNX_PATH` overrides it.
    """

    def __init__(
        self,
        log_level: LogLevel = LogLevel.WARNING,
        save_onnx: bool = False,
        onnx_prefix: str = "",
        save_path: str | os.PathLike[str] = "",
    ) -> None:
        if not isinstance(log_level, LogLevel):
            raise TypeError(f"log_level must be a LogLevel, not {type(log_level).__name__}")
        if save_onnx and not onnx_prefix.strip():
            raise ValueError("save_onnx=True needs an onnx_prefix to name the files with")
        named = os.environ.get("ORTMODULE_LOG_LEVEL", "").upper() or log_level.name
        if named not in LogLevel.__members__:
            known = ", ".join(LogLevel.__members__)
            raise ValueError(f"ORTMODULE_LOG_LEVEL is {named!r}, but must be one of {known}")
        self.log_level = LogLevel[named]
        self.save_onnx, self.onnx_prefix = save_onnx, onnx_prefix
        self.save_path = os.environ.get("ORTMODULE_SAVE_ONNX_PATH") or os.fspath(save_path) or "."


@dataclass(frozen=True)
class Options:
    """A wrapper's constructor arguments. A copied or unpickled wrapper is rebuilt from them."""

    debug: DebugOptions = field(default_factory=DebugOptions)
    fallback: str = "warn"
    recompute: bool = False
    kernels: Kernels = "generated"

    def __post_init__(self) -> None:
        if not isinstance(self.debug, DebugOptions):
            raise TypeError(f"debug_options must be a DebugOptions, not {self.debug!r}")
        if self.fallback not in ("warn", "never"):
            raise ValueError(f'fallback must be "warn" or "never", not {self.fallback!r}')
        if self.kernels not in ("generated", "standard"):
            raise ValueError(f'kernels must be "generated" or "standard", not {self.kernels!r}')
        if not isinstance(self.recompute, bool):
            raise TypeError(f"recompute must be True or False, not {self.recompute!r}")
