"""The comparison that the other tests rest on."""

import pytest
import torch
from torch import nn

from tests.eager_check import Lambda, assert_same, compare, rand


def scaled(forward, backward):
    return Lambda(lambda x: x.detach().sin() * forward + (x - x.detach()) * backward)


@pytest.mark.parametrize("wrong", [0.0, -1e-9, 1.01e-9])
def test_a_small_wrong_gradient_fails(wrong):
    compare(scaled(1, 1e-9), scaled(1, 1e-9), rand(5))
    with pytest.raises(AssertionError, match="input gradients"):
        compare(scaled(1, wrong), scaled(1, 1e-9), rand(5))


def test_a_large_tensor_hides_no_error_in_a_small_one():
    with pytest.raises(AssertionError):
        assert_same([torch.ones(2), torch.zeros(2)], [torch.ones(2), torch.full([2], 1e-9)])


class Centred(nn.Module):
    """The bias's gradient is `leak` times a sum, and otherwise only rounding noise."""

    def __init__(self, dtype, leak=0.0):
        super().__init__()
        self.bias, self.dtype, self.leak = nn.Parameter(torch.ones(7)), dtype, leak

    def forward(self, x):
        y = (x + self.bias).to(self.dtype)
        return ((y - y.mean(0) + self.leak * self.bias) * 1e-3).float()


def test_a_gradient_of_zero_is_judged_by_eager_s_noise():
    torch.manual_seed(0)
    x = rand(33, 7)
    compare(Centred(torch.float64), Centred(torch.float32), x)
    with pytest.raises(AssertionError, match="bias"):
        compare(Centred(torch.float64, leak=2e-5), Centred(torch.float32), x.detach() * 10)
