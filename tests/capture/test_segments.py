"""Reductions over segments, and operators whose gradients are peculiar."""

import functools
import math

import pytest
import torch
from torch.nn import functional

from tests.capture.cases import check_cases
from tests.eager_check import check, pair, rand


@pytest.mark.slow
def test_segments_with_ties_and_empty_ones():
    def reduce(kind, x, lengths):
        ends = functional.pad(lengths.cumsum(0), (1, 0))
        signs = torch.arange(x.shape[1]) % 2 - 0.5  # Ties share only a positive gradient.
        y = torch.segment_reduce(x, kind, lengths=lengths)
        return y * signs, torch.segment_reduce(x, kind, offsets=ends[1:], initial=1)

    kinds = "max", "min", "sum", "mean", "prod"
    x = torch.randint(-2, 3, (9, 4)).float().requires_grad_()
    cases = {kind: functools.partial(reduce, kind) for kind in kinds}
    check_cases(cases, [x, torch.tensor([3, 0, 5, 1])], symbolic=True)


def test_a_norm_of_order_0_gives_no_gradient():
    wrapped = check(lambda x, y: torch.linalg.vector_norm(x.sin(), 0) + y, rand(3), rand(2))
    x = rand(3)
    wrapped(x, torch.ones(2)).sum().backward()
    assert x.grad is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nextafter_is_exact(dtype):
    limits = torch.finfo(dtype)
    powers = 2.0 ** torch.arange(-1075, 1025, dtype=torch.float64)
    x = torch.cat([powers, powers * 1.5, powers * (1 - limits.eps / 2), powers * (1 + limits.eps)])
    x = torch.cat([x, -x, torch.tensor([limits.max, math.nan], dtype=x.dtype)]).to(dtype)
    goals = torch.tensor([[-math.inf], [0], [1], [math.inf], [math.nan]], dtype=dtype)
    ours, theirs = (model(x, goals) for model in pair(torch.nextafter))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
