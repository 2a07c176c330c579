"""PyTorch's functions that branch on a tensor's data, in forms that Dynamo traces without a break.

A substitute's first argument is the original function. It calls that for the cases that it does not
handle, so invalid arguments get eager's errors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ortgrad import dynamo_internals as dynamo
from ortgrad import torch_internals as internals
from ortgrad.capture import qat_modules
from ortgrad.capture.assertions import checked


def batch_norm(original: Any, self: Any, input: Tensor) -> Tensor:
    """With no momentum, PyTorch reads the count of batches as a Python number."""
    averages = self.momentum is None and self.training and self.track_running_stats
    if not averages or self.num_batches_tracked is None or self.running_mean is None:
        return original(self, input)
    self._check_input_dim(input)
    self.num_batches_tracked.add_(1)
    mean, variance = torch.zeros_like(self.running_mean), torch.zeros_like(self.running_var)
    y = functional.batch_norm(input, mean, variance, self.weight, self.bias, True, 1.0, self.eps)
    if input.numel():
        share = self.num_batches_tracked.double().reciprocal()
        for running, new in ((self.running_mean, mean), (self.running_var, variance)):
            running.data.copy_(share * new.double() + (1 - share) * running.double())
    return y


def gaussian_nll_loss(
    original: Any,
    input: Tensor,
    target: Tensor,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    if isinstance(var, Tensor):
        if var.shape != input.shape and var.shape == input.shape[:-1]:
            var = var.unsqueeze(-1)
        mismatched = [n for n, wanted in zip(var.shape, input.shape, strict=False) if n != wanted]
        if (
            var.dim() == input.dim()
            and mismatched in ([], [1])
            and reduction in ("none", "mean", "sum")
        ):
            var = checked(var, var < 0, "ValueError", "var has negative entry/entries")
            with torch.no_grad():  # The gradient passes as if nothing were clamped.
                var.clamp_(min=eps)
            loss = ((input - target).square() / var + var.log()) / 2
            loss = loss + math.log(2 * math.pi) / 2 if full else loss
            return loss if reduction == "none" else getattr(loss, reduction)()
    return original(input, target, var, full, eps, reduction)


def _are_weights(weights: Any, count: int, real: bool) -> bool:
    return weights is None or (
        weights.shape == (count,)
        and weights.is_floating_point() == real
        and not weights.is_complex()
        and weights.dtype != torch.bool
    )


def cov(
    original: Any, input: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None
) -> Tensor:
    x = torch.atleast_2d(input)
    count = x.shape[1]
    fits = _are_weights(fweights, count, False) and _are_weights(aweights, count, True)
    if x.dim() > 2 or not x.is_floating_point() or not fits:
        return original(input, correction=correction, fweights=fweights, aweights=aweights)
    weights = None
    for name, factor in (("fweights", fweights), ("aweights", aweights)):
        if factor is not None:
            factor = checked(
                factor, ~(factor >= 0), "RuntimeError", f"cov(): {name} cannot be negative"
            )
            weights = factor if weights is None else weights * factor
    if weights is None:
        centred = x - x.sum(1, keepdim=True) / count
        return (centred @ centred.T / max(count - correction, 0)).squeeze()
    total = weights.sum()
    if count:
        total = checked(total, total == 0, "RuntimeError", _NO_WEIGHT)
    centred = x - (x * weights).sum(1, keepdim=True) / total
    if aweights is not None and correction:
        freedom = total - correction * (weights * aweights).sum() / total
    else:
        freedom = total - correction
    freedom = torch.where(freedom <= 0, 0, freedom)
    return (torch.mm(centred, (centred * weights).T) / freedom).squeeze()


def corrcoef(original: Any, input: Tensor) -> Tensor:
    if input.dim() > 2 or not input.is_floating_point():
        return original(input)
    c = torch.cov(input)
    if not c.dim():
        return c / c
    deviations = c.diagonal().sqrt()
    return (c / deviations[:, None] / deviations).clamp(-1, 1)


def narrow(original: Any, input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    """A start that is a tensor is read first, so the result is still a view."""
    if isinstance(start, Tensor) and start.dim() == 0 and start.dtype in (torch.int32, torch.int64):
        size = input.shape[dim]
        start = torch.where(start < 0, start + size, start).item()
        for holds in (start >= 0, start + length <= size):
            internals.assert_in_graph(holds, lambda: _OUT_OF_RANGE)
    return original(input, dim, start, length)


def one_hot(original: Any, tensor: Tensor, num_classes: Any = -1) -> Tensor:
    """If `num_classes` is -1, it is one more than the largest value."""
    if num_classes == -1 and tensor.numel() and tensor.dtype == torch.int64:
        classes = torch.arange(tensor.max().clamp(min=0).item() + 1, device=tensor.device)
        tensor = checked(tensor, tensor < 0, "RuntimeError", "Class values must be non-negative.")
        return (tensor[..., None] == classes).long()
    return original(tensor, num_classes)


_OUT_OF_RANGE = "narrow(): start is out of range"
_NO_WEIGHT = "cov(): weights sum to zero, can't be normalized"
_SUBSTITUTES: list[tuple[Any, Callable[..., Any]]] = [
    (nn.BatchNorm1d.forward, batch_norm),
    (functional.gaussian_nll_loss, gaussian_nll_loss),
    (functional.one_hot, one_hot),
    (torch.narrow, narrow),
    (torch.cov, cov),
    (torch.corrcoef, corrcoef),
]
_METHODS: dict[str, Callable[..., Any]] = {"cov": cov, "corrcoef": corrcoef, "narrow": narrow}


def call(stock: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Trace a call of a Python or PyTorch function, by its substitute if it has one."""
    target, bound = dynamo.callee(function)
    if target is qat_modules.setting:
        return dynamo.specialize_element(tx, args[0])
    matches = (ours for theirs, ours in _SUBSTITUTES if theirs is target)
    substitute = next(matches, None) or qat_modules.substitute(target, dynamo.name_of(tx))
    if substitute is None:
        return stock(function, tx, args, kwargs)
    original = dynamo.function_of(
        lambda *a, **k: stock(function, dynamo.current(tx), list(a[len(bound) :]), k)
    )
    return dynamo.call_instead(tx, substitute, [original, *bound, *args], kwargs)


def call_method(
    stock: Callable[..., Any], tensor: Any, tx: Any, name: str, args: Any, kwargs: Any
) -> Any:
    if name not in _METHODS:
        return stock(tensor, tx, name, args, kwargs)
    original = dynamo.function_of(lambda x, *a, **k: stock(x, dynamo.current(tx), name, list(a), k))
    return dynamo.call_instead(tx, _METHODS[name], [original, tensor, *args], kwargs)
