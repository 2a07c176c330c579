"""Gradients computed on their nonzero rows equal eager's, even with infinities and NaN."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from ortgrad.passes import sparse_rows
from tests.eager_check import check, compare, pair, rand

pytestmark = pytest.mark.usefixtures("either_kernels")
PICKS = {
    "max": lambda h: h.max(1).values,
    "min of the batch": lambda h: h.min(0).values,
    "max after a transpose": lambda h: h.transpose(1, 2).max(2).values,
    "top-k": lambda h: h.topk(2, dim=1).values,
    "first token": lambda h: h[:, 0],
    "last token": lambda h: h[:, -1],
    "last tokens": lambda h: h[:, -2:],
    "repeated tokens": lambda h: h[:, [3, -1, 3]],
    "a token each": lambda h: h[torch.arange(len(h)), torch.arange(len(h)) % 3],
    "gathered": lambda h: h.gather(1, torch.tensor([[[1, 1, 3]], [[0, 2, 2]]])),
}


class Layers(nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.first, self.up, self.down = nn.Linear(5, 6), nn.Linear(6, 8), nn.Linear(8, 6)
        self.norm, self.last, self.pick = nn.LayerNorm(6), nn.Parameter(torch.randn(6, 3)), pick

    def forward(self, x, gain):
        h = self.first(x).relu()
        h = self.norm(h + self.down(functional.gelu(self.up(h))))
        return self.pick((h.tanh() * gain / (gain + 3)) @ self.last).exp()


@pytest.fixture
def saved_products(monkeypatch):
    """For each graph that gains, how many products no longer have to run on every row."""
    counts = []

    def dense_products(graph):
        return sum(node.op_type in ("Gemm", "MatMul") for node in graph)

    def counting(graph):
        before = dense_products(graph)
        sparse_rows.compact_sparse_rows(graph)
        if saved := before - dense_products(graph):
            counts.append(saved)

    monkeypatch.setattr(sparse_rows, "LEAST_WORK", 0)  # The tests' products are small.
    monkeypatch.setattr("ortgrad.targets.cpu.target.compact_sparse_rows", counting)
    return counts


@pytest.mark.parametrize("pick", PICKS)
@pytest.mark.sampled(5)
def test_rows_pass_through_every_layer(pick, saved_products):
    torch.manual_seed(0)
    wrapped, eager = pair(Layers(PICKS[pick]))
    for batch, length in ((6, 20), (7, 23), (5, 4)):  # The second makes the sizes symbolic.
        compare(wrapped, eager, rand(batch, length, 5), torch.rand(length, 1) + 1)
    assert saved_products == [8, 8]


@pytest.mark.parametrize("special", [math.inf, math.nan, -3.0])
def test_a_nan_in_a_row_that_is_not_picked_reaches_the_gradient(special, saved_products):
    wrapped, eager = pair(Layers(PICKS["first token"]))
    x, gain = torch.randn(3, 9, 5), torch.ones(9, 1)
    (gain if special == -3 else x[1])[4] = special  # Adding 3 makes a division by zero.
    compare(wrapped, eager, x, gain)
    assert saved_products
    assert eager.first.weight.grad.isnan().any()


def test_a_layer_that_is_also_read_whole(saved_products):
    def both(x, w, v):
        h = (x @ w).sigmoid()
        return (h @ v).max(1).values, h.mean(1)

    check(both, rand(2, 30, 4), rand(4, 5), rand(5, 3))
    assert saved_products == [2]


def test_a_gradient_with_few_zero_rows(saved_products):
    check(lambda x, w: (x @ w).max(1).values, rand(2, 2, 4), rand(4, 50))
    assert saved_products == [2]


@pytest.mark.parametrize("length", [256, 131])
@pytest.mark.parametrize("kind", ["max", "min"])
def test_a_long_search_finds_the_first_extreme(kind, length):
    x = torch.randint(-9, 9, (2, length, 7)).float().requires_grad_()
    wrapped, eager = pair(lambda x: getattr(x, kind)(1))
    for size in (length, length - 1, 3):
        compare(wrapped, eager, x[:, :size].contiguous())


def test_a_large_embedding_s_gradient():
    wrapped, eager = pair(nn.Embedding(2**15, 64, padding_idx=5))
    for tokens in (torch.tensor([[5, 9, 9], [2**15 - 1, 0, 9]]), torch.randint(99, (4, 70))):
        compare(wrapped, eager, tokens)
    compare(wrapped, eager, torch.zeros(0, 3, dtype=torch.int64))
