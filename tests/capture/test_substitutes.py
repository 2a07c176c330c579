"""PyTorch's functions that branch on data stay in one graph, and keep their errors."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import ortgrad
from tests.capture.cases import check_cases
from tests.eager_check import Lambda, compare, pair, rand

CASES = {
    "gaussian": lambda x, w: functional.gaussian_nll_loss(x, x.flip(0), w.expand_as(x), eps=0.5),
    "one variance a row": lambda x, w: nn.GaussianNLLLoss(full=True)(x.T, x.T.sin(), w),
    "cov": lambda x, w: x.cov(),
    "weighted": lambda x, w: torch.cov(x, fweights=(w * 5).long() + 1, aweights=w),
    "corrcoef": lambda x, w: torch.corrcoef(x),
}


@pytest.mark.slow
def test_against_eager():
    calls = ([rand(*shape), torch.rand(shape[1]).requires_grad_()] for shape in ((3, 8), (4, 6)))
    check_cases(CASES, *calls, symbolic=True)


@pytest.mark.parametrize(("name", "error"), [("gaussian", ValueError), ("weighted", RuntimeError)])
def test_a_negative_weight_is_eagers_error(name, error):
    with pytest.raises(error, match="negative"):
        ortgrad.ORTModule(Lambda(CASES[name]))(rand(2, 3), torch.tensor([1, -0.1, 1]))


def test_narrow_from_a_tensor():
    wrapped, eager = pair(lambda x, start: x.narrow(1, start, 2).sin())
    for start in (0, 3, -2):
        compare(wrapped, eager, rand(2, 5), torch.tensor(start))
    with pytest.raises(RuntimeError, match="exceeds dimension size"):
        wrapped(rand(2, 5), torch.tensor(4))


def test_batch_norm_with_a_cumulative_average():
    norm = nn.BatchNorm1d(3, momentum=None)
    wrapped, eager = pair(nn.Sequential(norm, nn.Tanh(), norm))
    for _ in range(3):
        compare(wrapped, eager, rand(5, 3))
    assert len(wrapped.report().graphs) == 1
