"""Comparing a step's results with eager PyTorch's, with an allowance for rounding."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ortgrad.checking.repeated_step import GLOBAL, Key, Outcome, RepeatedStep
from ortgrad.checking.result import Row
from ortgrad.display import plural

# The error that is always accepted, relative to a tensor's largest element.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# The relative perturbation of inputs and weights that imitates rounding: a few units in the last
# place.
_PERTURBATIONS = {
    torch.float64: 4e-15,
    torch.float32: 2e-6,
    torch.float16: 1e-3,
    torch.bfloat16: 8e-3,
}
_MARGIN = 3


class Comparison:
    """The outcome of a step compared with the eager outcome, with one row for each value."""

    def __init__(self, step: RepeatedStep, actual: Outcome) -> None:
        self._step, self._expected, self._actual = step, step.expected, actual
        self._keys = list(filter(self._is_compared, self._expected | actual))
        self._noise: dict[Key, float] = defaultdict(float)
        gradients = (d for (kind, _), d in self._expected.items() if kind == "gradient")
        self._largest_gradient = max((_largest(d) for d in gradients if d is not None), default=0)
        self.precision = coarsest(self._expected.values())
        self.rows = [self._row(key) for key in self._keys]

    def agrees(self) -> bool:
        return all(row.ok for row in self.rows)

    def is_close(self) -> bool:
        """Whether all rows agree without the allowance for noise, which could hide a small bug."""
        return all(row.error <= _TOLERANCES[self.precision] and row.ok for row in self.rows)

    def allow_for_rounding(self, precision: torch.dtype = torch.float64) -> None:
        """Allow for how far the eager results move when their inputs change in the last few bits.

        That covers sums that cancel, and values so near a kink that rounding decides their side.
        `precision` is the coarsest type that the computation uses internally.
        """
        self.precision = max(self.precision, precision, key=_TOLERANCES.__getitem__)
        for factor in (1, -1, 0.7, -0.7):
            if self.agrees():
                return
            try:
                moved = self._step.run_eagerly(factor * _PERTURBATIONS[self.precision])
            except (RuntimeError, ValueError, AssertionError):  # A value left its valid range.
                continue
            for position, key in enumerate(self._keys):
                a, b = moved.get(key), self._expected.get(key)
                if self.rows[position].ok or not _is_float(b) or _describe(a) != _describe(b):
                    continue
                if math.isfinite(gap := _difference(a, b)[0]):
                    self._noise[key] = max(self._noise[key], gap)
                self.rows[position] = self._row(key)

    def _is_compared(self, key: Key) -> bool:
        a, b = self._actual.get(key), self._expected.get(key)
        if key[1].startswith(GLOBAL):  # A leaf created inside `forward` differs on each run.
            return a is not None and b is not None
        if key[0] == "state":
            return a is not b
        return isinstance(a, Tensor) or isinstance(b, Tensor) or a != b or _is_float(b)

    def _row(self, key: Key) -> Row:
        a: Any = self._actual.get(key)
        b: Any = self._expected.get(key)
        if _describe(a) != _describe(b):
            return Row(*key, math.inf, 0, f"{_describe(a)}, but {_describe(b)} in eager")
        if not (isinstance(b, Tensor) or _is_float(b)):
            return Row(*key, math.inf, 0, f"{a!r}, but {b!r} in eager")
        gap, scale = _difference(a, b)
        if not _is_float(b):
            wrong = f"{int((a != b).sum())} of {plural(b.numel(), 'element')}"
            return Row(*key, gap / (scale or 1), 0, wrong if gap else "")
        if not math.isfinite(gap):
            return Row(*key, math.inf, 0, "NaN or infinity in other places than in eager")
        tolerance, noise = _TOLERANCES[self.precision], self._noise[key]
        if gap <= tolerance * scale:
            return Row(*key, gap / (scale or 1), tolerance)
        # A gradient may be zero except for rounding, as for a bias before a normalisation.
        negligible = key[0] == "gradient" and gap + scale <= tolerance * self._largest_gradient
        if negligible and noise > scale / 10:
            return Row(*key, gap / self._largest_gradient, tolerance, "zero but for rounding")
        scale = scale or gap
        row = Row(*key, gap / scale, tolerance + _MARGIN * noise / scale)
        return dataclasses.replace(row, note="rounding moves eager's as far") if row.ok else row


def coarsest(values: Iterable[Any]) -> torch.dtype:
    """The least precise of the float types among the values, and of autocast's if it is on."""
    tensors = [x for x in values if isinstance(x, Tensor)]
    devices = {x.device.type for x in tensors}
    types = {torch.float64, *(x.dtype.to_real() for x in tensors if _is_float(x))}
    types |= {torch.get_autocast_dtype(d) for d in devices if torch.is_autocast_enabled(d)}
    if "cuda" in devices and torch.float32 in types and _may_use_tf32(tensors):
        types.add(torch.float16)  # TF32 has as many mantissa bits as float16.
    return max(types & _TOLERANCES.keys(), key=_TOLERANCES.__getitem__)


def _may_use_tf32(tensors: list[Tensor]) -> bool:
    convolves = torch.backends.cudnn.allow_tf32 and any(x.dim() > 3 for x in tensors)
    return convolves or torch.get_float32_matmul_precision() != "highest"


def _is_float(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.is_floating_point() or x.is_complex()
    return isinstance(x, float)


def _describe(x: Any) -> str:
    if isinstance(x, Tensor):
        return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)} on {x.device}"
    return "None" if x is None else type(x).__name__


def _difference(actual: Any, expected: Any) -> tuple[float, float]:
    """The largest difference, and the largest expected magnitude among the elements that differ.

    Equal elements are left out, so that the -1e9 of a mask does not hide errors beside it.
    """
    a, b = (_wide(x) for x in (actual, expected))
    differs = (a != b) & ~(a.isnan() & b.isnan())
    gaps = (a - b).where(differs, 0)
    return _largest(gaps) if gaps.isfinite().all() else math.inf, _largest(b.where(differs, 0))


def _wide(x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        return torch.tensor(x, dtype=torch.float64)
    x = x.full_tensor() if hasattr(x, "full_tensor") else x
    return x.to(torch.promote_types(x.dtype, torch.float32 if _is_float(x) else torch.float64))


def _largest(x: Tensor) -> float:
    return x.abs().nan_to_num(0, 0).max().item() if x.numel() else 0
