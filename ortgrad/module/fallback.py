"""What happens when part of a model cannot run in ONNX Runtime."""

from __future__ import annotations

import os
import warnings

from ortgrad.errors import FallbackWarning, UnsupportedError


class Policy:
    """The `fallback=` option, and the record of what has been left to PyTorch."""

    def __init__(self, fallback: str) -> None:
        if fallback not in ("warn", "never"):
            raise ValueError(f'fallback must be "warn" or "never", not {fallback!r}')
        disabled = "FALLBACK_DISABLE" in os.environ.get("ORTMODULE_FALLBACK_POLICY", "")
        self.fallback = "never" if disabled else fallback
        self.left: dict[tuple[str, str], UnsupportedError] = {}

    def fall_back(self, error: UnsupportedError) -> None:
        """Raise, or warn once for each operator and line."""
        if self.fallback == "never":
            remedy = f'{error.remedy} With fallback="warn" it is left to PyTorch.'.lstrip()
            raise UnsupportedError(error.reason, error.source, remedy) from None
        key = error.source[:2] if error.source else (error.reason, "")
        if key not in self.left:
            warnings.warn(f"{error} It runs in PyTorch instead.", FallbackWarning, stacklevel=2)
            self.left[key] = error
