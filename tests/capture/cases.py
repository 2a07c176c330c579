"""Checks many named cases in one compiled call, with separate gradients for each case."""

import functools
import math

import torch
from torch import nn

import ortgrad
from tests.eager_check import assert_same, fresh

INF, NAN = math.inf, math.nan


class Cases(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, operands):
        return [_doubled(f(*inputs)) for f, inputs in zip(self.functions, operands, strict=True)]


def _doubled(result):
    """Compute something from each result, since a bare view of an input would stay in PyTorch."""
    results = result if isinstance(result, tuple | list) else [result]
    return [y * 2 if y.is_floating_point() else y for y in results]


def _results(model, count, args, symbolic, order):
    operands = [[fresh(x) for x in args] for _ in range(count)]
    for x in (x for inputs in operands for x in inputs if symbolic):
        torch._dynamo.maybe_mark_dynamic(x, list(range(x.dim())))
    torch.manual_seed(0)
    results = latest = model(operands)
    for remaining in reversed(range(order)):
        latest = _gradients(latest, operands, create_graph=bool(remaining))
        results = [[*old, *new] for old, new in zip(results, latest, strict=True)]
    return results


def _gradients(outputs, operands, create_graph):
    differentiable = [y for ys in outputs for y in ys if y is not None and y.requires_grad]
    wrt = [[x for x in inputs if x.requires_grad] for inputs in operands]
    if not differentiable:
        return [[] for _ in wrt]
    seeds = [
        torch.rand(y.shape, generator=torch.Generator().manual_seed(1)) + 1 for y in differentiable
    ]
    seeds = [seed.to(y) for seed, y in zip(seeds, differentiable, strict=True)]
    flat = [x for inputs in wrt for x in inputs]
    settings = {"create_graph": create_graph, "materialize_grads": True}
    gradients = iter(torch.autograd.grad(differentiable, flat, seeds, **settings))
    return [[next(gradients) for _ in inputs] for inputs in wrt]


def check_cases(
    cases, *calls, symbolic=False, order=1, same=None, precision=None, fallback="never"
):
    """Compare each case's results and `order` derivatives with eager, for each tuple of tensors."""
    eager = Cases(list(cases.values()))
    wrapped, faults = ortgrad.ORTModule(eager, fallback=fallback), []
    for args in calls:
        both = (_results(model, len(cases), args, symbolic, order) for model in (wrapped, eager))
        for name, actual, expected in zip(cases, *both, strict=True):
            alone = functools.partial(_results, Cases([cases[name]]), 1, args, False, order)
            try:
                if same:
                    same(actual, expected)
                else:
                    assert_same(actual, expected, precision, alone)
            except AssertionError as error:
                faults.append(f"{name}: {error}")
    assert not faults, "\n".join(faults)


def assert_each_close(actual, expected):
    """Compare element by element, so that a large element hides no error in a small one."""
    for position, (a, b) in enumerate(zip(actual, expected, strict=True)):
        unit = 1e-12 if b.dtype == torch.float64 else 1e-6
        assert a.dtype == b.dtype
        far = ~torch.isclose(a, b, 10 * unit, unit, True) if b.is_floating_point() else a != b
        mismatches = f"{a[far].tolist()} for {b[far].tolist()} at {far.nonzero().tolist()}"
        assert not far.any(), f"result {position} has {mismatches}"
