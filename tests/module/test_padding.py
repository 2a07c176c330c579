"""Padding and ignored labels cost nothing, and change nothing that is returned."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import ortgrad
from tests.eager_check import assert_same, check, compare, pair

WIDTH, CLASSES, BATCH, LENGTH = 128, 2500, 6, 72


class Layer(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention, self.norm = attention, nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 200), nn.Linear(200, WIDTH, bias=False)

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = self.attention(q, k, v, mask[:, None, None])
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(x)))


def additive(mask):
    return (1.0 - mask.float()) * torch.finfo(torch.float32).min


def causal(mask):
    return mask & torch.ones(mask.shape[-1], mask.shape[-1], dtype=torch.bool).tril()


ATTENTION = {
    "boolean": functional.scaled_dot_product_attention,
    "causal": lambda q, k, v, m: functional.scaled_dot_product_attention(q, k, v, causal(m)),
    "additive": lambda q, k, v, m: functional.scaled_dot_product_attention(
        q, k, v, additive(m).clamp(min=-1e30)
    ),
    "written out": lambda q, k, v, m: (q @ k.mT / 6 + additive(m)).softmax(-1) @ v,
    "filled": lambda q, k, v, m: (q @ k.mT / 6).masked_fill(~causal(m), -1e9).softmax(-1) @ v,
}


def loss(logits, labels, **settings):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **settings)


def pooled(net, x, mask, _):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


ENDS = {
    "first token": lambda net, x, mask, labels: x[:, 0].tanh(),
    "pooled": pooled,
    "loss": lambda net, x, mask, labels: loss(net.head(x), labels),
    "shifted sum": lambda net, x, mask, labels: loss(
        net.head(x)[:, :-1], labels[:, 1:], reduction="sum"
    ),
    "each loss": lambda net, x, mask, labels: functional.cross_entropy(
        net.head(x).mT, labels, reduction="none"
    ),
    "logits too": lambda net, x, mask, labels: (loss(y := net.head(x), labels), y),
}


class Net(nn.Module):
    def __init__(self, attention, end, checkpoints=False):
        super().__init__()
        self.end, self.checkpoints = ENDS[end], checkpoints
        self.embedding, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.embedding.weight = self.head.weight
        self.layers = nn.ModuleList(Layer(ATTENTION[attention]) for _ in range(2))

    def forward(self, tokens, mask, labels):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = (
                checkpoint(layer, x, mask, use_reentrant=False)
                if self.checkpoints
                else layer(x, mask)
            )
        return self.end(self, x, mask, labels)


def batch(pattern, length=LENGTH):
    kept = torch.arange(length) < torch.randint(1, length, (BATCH, 1))
    mask = {
        "right": kept,
        "left": kept.flip(1),
        "holes": torch.rand(BATCH, length) < 0.5,
        "empty texts": kept & (torch.arange(BATCH)[:, None] % 3 > 0),
    }.get(pattern, torch.ones_like(kept))
    counts = mask & (torch.rand(BATCH, length) < {"no labels": 0, "full": 1}.get(pattern, 0.5))
    tokens, labels = torch.randint(CLASSES, (2, BATCH, length))
    return tokens, mask, labels.where(counts, -100)


@pytest.mark.parametrize(
    ("attention", "end"),
    [
        pytest.param(a, e, marks=[] if j % len(ATTENTION) == i else [pytest.mark.slow])
        for i, a in enumerate(ATTENTION)
        for j, e in enumerate(ENDS)
    ],
)
@pytest.mark.sampled(2)
def test_any_mask_gives_eagers_results_from_one_graph(attention, end):
    wrapped, eager = pair(Net(attention, end))
    compare(wrapped, eager, *batch("right"))
    if end != "logits too":
        assert wrapped.report().skipped_share > 0.3
    for pattern in ("left", "holes", "no labels", "full"):
        compare(wrapped, eager, *batch(pattern))
    if attention == "additive":
        # Eager's fused kernel has a wrong gradient where a finite mask hides every key.
        for layer in eager.layers:
            layer.attention = sdpa_kernel(SDPBackend.MATH)(layer.attention)
    compare(wrapped, eager, *batch("empty texts"))
    assert len(wrapped.report().graphs) == 1


def test_lengths_may_vary():
    wrapped, eager = pair(Net("causal", "loss"))
    for length in (LENGTH, 90, 13, 101):
        compare(wrapped, eager, *batch("right", length))
    assert len(wrapped.report().graphs) == 2
    assert "of the arithmetic changed nothing" in str(wrapped.report())


def test_checkpoints():
    check(Net("boolean", "loss", checkpoints=True), *batch("empty texts"))


def test_second_derivatives():
    def penalty_gradients(model):
        weights = list(model.parameters())
        first = torch.autograd.grad(model(*given), weights, create_graph=True)
        return first, torch.autograd.grad(sum(d.square().sum() for d in first), weights)

    net, given = Net("written out", "loss"), batch("holes")
    del net.layers[1]
    assert_same(*map(penalty_gradients, pair(net)))


def test_train_step():
    net = Net("causal", "shifted sum")
    eager, given = copy.deepcopy(net), batch("left")
    step = ortgrad.TrainStep(net, torch.optim.SGD(net.parameters(), lr=0.01))
    (expected := eager(*given)).backward()
    torch.optim.SGD(eager.parameters(), lr=0.01).step()
    assert_same((step(*given), net.state_dict()), (expected.detach(), eager.state_dict()))


@pytest.mark.parametrize(
    "after", [torch.log, torch.reciprocal, functional.normalize, lambda y: y - y.mean(0)]
)
def test_a_row_is_computed_if_skipping_it_could_be_observed(after):
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return (after(super().forward(x)) * mask).sum(0)

    layer = Masked(WIDTH, WIDTH, bias=False)
    nn.init.uniform_(layer.weight)
    check(layer.double(), torch.rand(300, WIDTH).double(), (torch.rand(300, 1) < 0.5).double())
