"""The errors and warnings that ortgrad raises."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple


class Source(NamedTuple):
    """The operation, as the user wrote it, that a node came from."""

    operator: str
    line: str = ""
    key: str = ""  # The node's name in the captured graph.
    module: str = ""  # The submodule that called it, such as "encoder.layers.0".

    def __str__(self) -> str:
        return f"{self.operator} at {shown(self.line)}" if self.line else self.operator


def shown(line: str) -> str:
    """Format a "path:number" for the user. A notebook cell's generated path becomes its name."""
    path, _, number = line.rpartition(":")
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name_cell = getattr(getattr(shell, "compile", None), "format_code_name", None)
    cell = name_cell(path) if name_cell else None
    return f"{cell[1]}, line {number}" if cell else line


class OrtgradError(RuntimeError):
    """The base class of ortgrad's own errors."""


class UnsupportedError(OrtgradError):
    """An operation has no translation, no gradient template or no kernel."""

    def __init__(self, reason: str, source: Source | None = None, remedy: str = "") -> None:
        super().__init__(reason)
        self.reason, self.source, self.remedy = reason, source, remedy

    def __str__(self) -> str:
        text = f"{self.source}: {self.reason}." if self.source else f"{self.reason}."
        return f"{text} {self.remedy}".rstrip()


class NoTorchError(OrtgradError, ImportError):
    """Something needs PyTorch, in an installation without it."""


@contextlib.contextmanager
def needs_torch(subject: str, alternative: str = "") -> Iterator[None]:
    """Raise NoTorchError if an import in the block fails because PyTorch is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] != "torch":
            raise
        raise NoTorchError(
            f"{subject} needs PyTorch, which is not installed. Run `pip install torch`, or install "
            f"ortgrad's [cpu] or [gpu] extra. {alternative}".rstrip()
        ) from None


class FallbackWarning(UserWarning):
    """Part of a model runs in PyTorch instead of ONNX Runtime."""


def warn(message: str) -> None:
    """Issue a UserWarning at the line that called ortgrad."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "ortgrad":
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
