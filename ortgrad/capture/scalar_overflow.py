"""Scalar arguments that overflow a tensor's type. Eager may refuse them, but fake kernels don't."""

from __future__ import annotations

from typing import Any

import torch

from ortgrad import torch_internals as internals
from ortgrad.capture.modes import outside_capture
from ortgrad.errors import UnsupportedError
from ortgrad.torch_internals import OpOverload, pytree, schema

_NUMBER = ("number", "Optional[number]")


def refuse_overflow(func: OpOverload, args: Any, kwargs: Any) -> None:
    """Leave the call to PyTorch if eager would raise an overflow error for a scalar argument."""
    formal = schema(func).arguments
    arguments = dict(zip((a.name for a in formal), args, strict=False)) | kwargs
    numbers = [
        a.name for a in formal if str(a.type) in _NUMBER and arguments.get(a.name) is not None
    ]
    if not numbers:
        return
    types = [x.dtype for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    types += [arguments.get("dtype") or torch.get_default_dtype()]
    ranges = [_range(dtype) for dtype in types if dtype != torch.bool]
    if not ranges:
        return
    low, high = max(low for low, _ in ranges), min(high for _, high in ranges)
    for name in numbers:
        number = arguments[name]
        if isinstance(number, torch.SymInt | torch.SymFloat):
            # A guard is worth its cost only where eager would refuse some value.
            huge = 1e300 if isinstance(number, torch.SymFloat) else 2**62
            if huge < high or not _eager_error(func, arguments | {name: huge}):
                continue
        elif not isinstance(number, int | float):
            continue
        if low <= number <= high:
            continue
        fixed = int(number) if isinstance(number, int | torch.SymInt) else float(number)
        if why := _eager_error(func, arguments | {name: fixed}):
            raise UnsupportedError(f"PyTorch refuses its `{name}` ({why})")


def _range(dtype: torch.dtype) -> tuple[Any, Any]:
    info = (torch.finfo if dtype.is_floating_point or dtype.is_complex else torch.iinfo)(dtype)
    return info.min, info.max


def _eager_error(func: OpOverload, arguments: dict[str, Any]) -> str | None:
    """Eager's overflow error for this call on tensors of a few elements, if it raises one."""

    def small(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            sizes = [min(internals.size_hint(size), 2) for size in x.shape]
            return torch.zeros(sizes, dtype=x.dtype, device=x.device)
        return internals.size_hint(x) if isinstance(x, torch.SymInt | torch.SymFloat) else x

    def run() -> str | None:
        try:
            func(**pytree.tree_map(small, arguments))
        except (RuntimeError, IndexError, ValueError, OverflowError) as error:
            return str(error) if "overflow" in str(error) else None
        return None

    return outside_capture(run)
