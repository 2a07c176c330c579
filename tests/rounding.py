"""Measuring how far rounding alone moves eager PyTorch's results."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Another implementation sums in another order, and a few trials see less than the worst.
MARGIN = 8


def _floats(tree):
    tensors = (x for x in tree_leaves(tree) if torch.is_tensor(x))
    return [x for x in tensors if x.is_floating_point() and x.layout == torch.strided]


class Jitter(TorchDispatchMode):
    """Moves each number that an operator computes up or down by one unit in the last place.

    Zeros and numbers that are only copied stay, and equal numbers move alike, so ties hold.
    """

    def __init__(self, trial):
        super().__init__()
        self._phase = trial

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = [] if func.is_view else [x.double().flatten() for x in _floats([args, kwargs])]
        given = torch.cat(given) if given else None
        results = func(*args, **(kwargs or {}))
        for y in _floats(results) if given is not None else ():
            computed = y.isfinite() & (y != 0) & ~torch.isin(y.double(), given)
            if computed.any():
                coin = torch.sin(y.double().frexp().mantissa * 1e9 + 2 * self._phase)
                moved = y.nextafter(torch.where(coin > 0, math.inf, -math.inf).to(y.dtype))
                y.copy_(torch.where(computed, moved, y))
        return results


def largest(x):
    """The largest finite magnitude in a tensor, and 0 for anything else."""
    if not torch.is_tensor(x) or not x.numel():
        return 0.0
    wide = x.detach().to(torch.complex128 if x.is_complex() else torch.float64)
    return wide.abs().nan_to_num(0, 0).max().item()


def noise(run, count=4):
    """For each leaf of what `run` returns, the largest error that rounding explains."""
    plain, trials = tree_leaves(run()), []
    for trial in range(count):
        with Jitter(trial):
            trials.append(tree_leaves(run()))
    return [
        MARGIN * max(largest(y.double() - x.double()) for y in moved) if _floats(x) else 0.0
        for x, *moved in zip(plain, *trials, strict=True)
    ]
