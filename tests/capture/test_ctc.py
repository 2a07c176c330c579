"""The CTC loss."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ortgrad
from tests.eager_check import check, compare, pair, rand


def batch(steps=12, count=4, longest=5, dtype=torch.float32, joined=False):
    """The targets are padded with an invalid class, and have few classes so that labels repeat."""
    lengths = torch.randint(longest + 1, (count,))
    durations = torch.randint(2 * longest, steps + 1, (count,))
    real = torch.arange(longest) < lengths[:, None]
    targets = torch.randint(1, 4, (count, longest)).masked_fill(~real, -100)
    return (
        rand(steps, count, 6, dtype=dtype),
        targets[real] if joined else targets,
        durations,
        lengths,
    )


def reductions(x, *rest):
    return [F.ctc_loss(x, *rest, reduction=kind) for kind in ("none", "mean", "sum")]


@pytest.mark.parametrize(("joined", "dtype"), [(False, torch.float32), (True, torch.float64)])
def test_lengths_and_sizes_vary(joined, dtype, either_kernels):
    wrapped, eager = pair(reductions)
    for sizes in [(12, 4, 5), (60, 3, 20), (45, 7, 18), (45, 7, 18)]:
        compare(wrapped, eager, *batch(*sizes, dtype, joined))
    assert len(wrapped.report().graphs) == 2


def test_new_tuples_of_lengths_need_no_new_graph():
    wrapped, eager = pair(nn.CTCLoss())
    for _ in range(4):
        x, targets, *lengths = batch()
        compare(wrapped, eager, x, targets, *(tuple(n.tolist()) for n in lengths))
    assert len(wrapped.report().graphs) == 1


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_edges(zero_infinity, either_kernels):
    """Empty inputs and targets, a short input, a class of probability 0, and a blank label."""
    x = torch.randn(5, 6, 4).log_softmax(2)
    x[1, 4, 0] = -math.inf
    targets = torch.tensor([[0, 0], [0, 0], [0, 0], [1, 1], [1, 2], [1, 3]])
    lengths = torch.tensor([0, 0, 5, 2, 5, 4]), torch.tensor([0, 1, 0, 2, 2, 2], dtype=torch.int32)
    check(nn.CTCLoss(3, "none", zero_infinity), x.requires_grad_(), targets, *lengths)


def test_one_sample_without_gradients():
    with torch.no_grad():
        check(
            lambda x, y: F.ctc_loss(x, y, (x.shape[0],), (2,), reduction="none"),
            rand(7, 3),
            torch.tensor([1, 2]),
        )


@pytest.mark.parametrize(
    ("position", "wrong", "message"),
    [(2, 13, "input_lengths"), (3, 6, "at least"), (3, -1, "target_lengths")],
)
def test_a_wrong_length_is_eagers_error(position, wrong, message):
    args = batch()
    args[position][0] = wrong
    with pytest.raises(RuntimeError, match=message):
        ortgrad.ORTModule(nn.CTCLoss())(*args)


def test_a_second_derivative_is_refused_as_in_eager():
    x, *rest = batch()
    with pytest.warns(ortgrad.FallbackWarning, match="second derivative"):
        (dx,) = torch.autograd.grad(ortgrad.ORTModule(nn.CTCLoss())(x, *rest), x, create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        dx.sum().backward()
