"""Many named cases in one compiled call, each with gradients of its own."""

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
        return [_through(f(*given)) for f, given in zip(self.functions, operands, strict=True)]


def _through(result):
    """Views of inputs are taken in PyTorch unless something is computed from them."""
    results = result if isinstance(result, tuple | list) else [result]
    return [y * 2 if y.is_floating_point() else y for y in results]


def _results(model, count, args, symbolic, order):
    operands = [[fresh(x) for x in args] for _ in range(count)]
    for x in (x for given in operands for x in given if symbolic):
        torch._dynamo.maybe_mark_dynamic(x, list(range(x.dim())))
    torch.manual_seed(0)
    found = latest = model(operands)
    for remaining in reversed(range(order)):
        latest = _gradients(latest, operands, create_graph=bool(remaining))
        found = [[*old, *new] for old, new in zip(found, latest, strict=True)]
    return found


def _gradients(outputs, operands, create_graph):
    live = [y for ys in outputs for y in ys if y is not None and y.requires_grad]
    wrt = [[x for x in given if x.requires_grad] for given in operands]
    if not live:
        return [[] for _ in wrt]
    seeds = [torch.rand(y.shape, generator=torch.Generator().manual_seed(1)) + 1 for y in live]
    seeds = [seed.to(y) for seed, y in zip(seeds, live, strict=True)]
    flat = [x for given in wrt for x in given]
    settings = {"create_graph": create_graph, "materialize_grads": True}
    found = iter(torch.autograd.grad(live, flat, seeds, **settings))
    return [[next(found) for _ in given] for given in wrt]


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
    """Element by element, so that a large one hides no error in a small one."""
    for position, (a, b) in enumerate(zip(actual, expected, strict=True)):
        unit = 1e-12 if b.dtype == torch.float64 else 1e-6
        assert a.dtype == b.dtype
        far = ~torch.isclose(a, b, 10 * unit, unit, True) if b.is_floating_point() else a != b
        found = f"{a[far].tolist()} for {b[far].tolist()} at {far.nonzero().tolist()}"
        assert not far.any(), f"result {position} has {found}"
