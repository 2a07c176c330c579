"""Checking a wrapped module against eager PyTorch."""

import copy
import functools
import re

import torch
from torch import nn
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_leaves

import ortgrad
from tests.rounding import largest, noise

HALF = [torch.float16, torch.bfloat16]


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def rand(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def fresh(x):
    """A copy with the same strides and no history."""
    if not isinstance(x, torch.Tensor):
        return x
    return torch.empty_like(x).copy_(x.detach()).requires_grad_(x.requires_grad)


def step(model, args, kwargs):
    """Everything that a forward and a backward pass with seeded cotangents make or change."""
    args = [fresh(x) for x in args]
    model.zero_grad()
    torch.manual_seed(0)
    outputs = tree_leaves(model(*args, **kwargs))
    tensors = [y for y in outputs if isinstance(y, torch.Tensor)]
    if live := [y for y in tensors if y.requires_grad]:
        seeded = torch.Generator().manual_seed(1)
        cotangents = [torch.randn(y.shape, generator=seeded).to(y) for y in live]
        torch.autograd.backward(live, cotangents)
    given = [x for x in args if isinstance(x, torch.Tensor)]
    return {
        "outputs": tensors,
        "requires_grad": [y.requires_grad for y in tensors],
        "inputs": given,
        "input gradients": [x.grad for x in given],
        "gradients": {name: p.grad for name, p in model.named_parameters()},
        "state": dict(model.state_dict()),
    }


def tolerances(dtype):
    """Relative to each element, and to the largest."""
    if dtype in HALF:
        return (2 * torch.finfo(dtype).eps,) * 2
    return (1e-10, 1e-11) if dtype == torch.float64 else (1e-4, 1e-5)


def assert_same(actual, expected, precision=None, again=None):
    """Equal but for rounding, relative to the largest element of each tensor.

    `precision` is the narrowest type on the way, where results have a wider one. A tensor whose
    terms cancel has no scale of its own: if `again` computes `expected` anew, such a tensor is
    allowed the noise that eager is measured to have in it.
    """
    (left, structure), (right, wanted) = tree_flatten(actual), tree_flatten_with_path(expected)
    assert structure == wanted
    measured = functools.cache(lambda: noise(again))
    for position, (a, (path, b)) in enumerate(zip(left, right, strict=True)):
        rtol, atol = tolerances(precision or getattr(b, "dtype", None))
        close = functools.partial(
            torch.testing.assert_close, a, b, rtol=rtol, equal_nan=True, msg=keystr(path).__add__
        )
        try:
            close(atol=atol * largest(b))
        except AssertionError:
            if again is None:
                raise
            # Noise beyond that of terms of size 1 comes from crossing a kink, and excuses nothing.
            close(atol=max(atol * largest(b), min(measured()[position], atol)))


def pair(model, fallback="never"):
    """The model wrapped, and a copy of it to run eagerly."""
    model = model if isinstance(model, nn.Module) else Lambda(model)
    return ortgrad.ORTModule(model, fallback=fallback), copy.deepcopy(model)


def assert_same_step(wrapped, eager, args, kwargs=None, precision=None):
    actual, expected = (step(model, args, kwargs or {}) for model in (wrapped, eager))
    assert_same(actual, expected, precision, lambda: step(copy.deepcopy(eager), args, kwargs or {}))


def compare(wrapped, eager, *args, **kwargs):
    assert_same_step(wrapped, eager, args, kwargs)


def check(model, *args, fallback="never", **kwargs):
    """Compare a module or a function with eager, and return it wrapped."""
    wrapped, eager = pair(model, fallback)
    compare(wrapped, eager, *args, **kwargs)
    return wrapped


def heavy_operators(model, *args, **kwargs):
    """The products, convolutions and transforms that PyTorch itself runs in a step."""
    with torch.profiler.profile() as profile:
        step(model, args, kwargs)
    heavy = r"aten::(.*mm|.*conv.*|_fft.*|_scaled_dot_product.*|mv|_ctc_loss.*)"
    return {event.name for event in profile.events() if re.fullmatch(heavy, event.name)}
