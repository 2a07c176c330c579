"""What happens when part of a model cannot run in ONNX Runtime."""

from __future__ import annotations

import os
import re
import traceback
import warnings

from ortgrad.capture.nodes import user_line
from ortgrad.engine import progress
from ortgrad.errors import FallbackWarning, Source, UnsupportedError


class Policy:
    """The `fallback=` option, and the record of what has been left to PyTorch."""

    def __init__(self, fallback: str) -> None:
        disabled = "FALLBACK_DISABLE" in os.environ.get("ORTMODULE_FALLBACK_POLICY", "")
        self.fallback = "never" if disabled else fallback
        self.left: dict[tuple[str, str], UnsupportedError] = {}

    def fall_back(self, error: UnsupportedError) -> None:
        """Raise, or warn once for each operator and line."""
        if self.fallback == "never":
            remedy = f'{error.remedy} With fallback="warn" it is left to PyTorch.'.lstrip()
            raise UnsupportedError(error.reason, error.source, remedy) from None
        if _key(error) not in self.left:
            progress.clear()
            warnings.warn(f"{error} It runs in PyTorch instead.", FallbackWarning, stacklevel=2)
            self.note(error)

    def note(self, error: UnsupportedError) -> None:
        """Record it for the report, without a warning."""
        self.left.setdefault(_key(error), error)


def _key(error: UnsupportedError) -> tuple[str, str]:
    return error.source[:2] if error.source else (error.reason, "")


def graph_break(message: str, stack: list[traceback.FrameSummary] | None) -> UnsupportedError:
    """Dynamo's account of a break, cut down to one line."""
    title = message.strip().partition("\n")[0].partition(" (unhinted")[0].rstrip(".")
    context = re.search(r"Developer debug context: (.+)", message)
    detail = f"{title}; {context[1][:120].strip()}" if context else title
    line = user_line("".join(traceback.format_list(stack)) if stack else message)
    reason = f"it breaks the captured graph ({detail})"
    return UnsupportedError(reason, Source("the Python code", line))
