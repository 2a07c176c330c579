"""Linear algebra that needs no factorisation."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ortgrad.capture.translator import aten, decomposition

decomposition(aten.vdot.default)(aten.dot.default)


@decomposition(aten.trace.default)
def trace(x: Tensor) -> Tensor:
    return x.diagonal().sum()


@decomposition(aten.addr.default)
def addr(x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.promote_types(a.dtype, b.dtype))
    x, a, b = x.to(dtype), a.to(dtype), b.to(dtype)
    return torch.addmm(x, a[:, None], b[None], beta=beta, alpha=alpha)


@decomposition(aten.addbmm.default)
def addbmm(x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposition(aten.linalg_cross.default)
def cross(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    return (a * b.roll(-1, dim) - a.roll(-1, dim) * b).roll(-1, dim)
