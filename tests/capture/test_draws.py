"""Random operators give eager's numbers, and leave each generator where eager does."""

import pytest
import torch
from torch import nn

import ortgrad
from tests.capture.cases import check_cases
from tests.eager_check import Lambda, assert_same, rand

SHARED = torch.Generator()


def draws(x, generator):
    p = x.softmax(-1)
    return [
        x * torch.randn(x.shape, generator=generator),
        torch.rand_like(x),
        torch.randint(9, x.shape, generator=SHARED),
        x[torch.randperm(len(x), generator=generator)],
        torch.bernoulli(p, generator=generator),
        torch.normal(x, p, generator=generator),
        torch.empty_like(x).exponential_(generator=SHARED),
        torch.empty_like(x).bernoulli_(0.3, generator=generator),
        torch.multinomial(p, 2, generator=generator),
        p.multinomial(7, replacement=True, generator=generator),
    ]


def test_generators_of_the_users():
    wrapped = ortgrad.ORTModule(Lambda(draws), fallback="never")

    def outcome(model, x, seed):
        generator = torch.Generator().manual_seed(seed)
        SHARED.manual_seed(seed + 1)
        torch.manual_seed(seed + 2)
        found = model(x, generator)
        gradient = torch.autograd.grad(found[0].sum() + found[3][0].sum(), x)
        return found, gradient, generator.get_state(), SHARED.get_state(), torch.get_rng_state()

    for seed, shape in enumerate([(4, 5), (6, 30), (3, 9), (5, 7)]):
        x = rand(*shape)
        assert_same(outcome(wrapped, x, seed), outcome(draws, x, seed))
    assert len(wrapped.report().graphs) == 2


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.generator = nn.Parameter(torch.ones(3)), torch.Generator()

    def forward(self, x):
        return (self.weight * x + torch.randn(x.shape, generator=self.generator)).square().sum()


def test_a_modules_generator_in_a_train_step():
    ours, eager, x = Noisy(), Noisy(), torch.randn(2, 3)
    step = ortgrad.TrainStep(ours, torch.optim.SGD(ours.parameters(), lr=0))
    for _ in range(2):
        assert_same(step(x), eager(x).detach())


DISTINCT = {
    "one": lambda p: torch.multinomial(p, 1),
    "one of a vector": lambda p: torch.multinomial(p[0], 1, replacement=True),
    "several": lambda p: torch.multinomial(p, 3),
    "transposed": lambda p: torch.multinomial(p.T + 0.1, 2),
}
# On a GPU these are left to PyTorch.
REPEATED = {
    "with replacement": lambda p: torch.multinomial(p, 500, replacement=True),
    "of a vector": lambda p: p[0, torch.multinomial(p[0], 9, replacement=True)],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("cases", [DISTINCT, pytest.param(REPEATED, marks=pytest.mark.cpu)])
def test_multinomial(cases, dtype):
    calls = ([rand(*shape, dtype=dtype).relu()] for shape in ((3, 40), (4, 30_000)))
    check_cases(cases, *calls, symbolic=dtype == torch.float32)


def test_multinomial_refuses_what_eager_does():
    wrapped = ortgrad.ORTModule(Lambda(lambda p: torch.multinomial(p, 1)))
    for row in ([0.0, 0], [-1.0, 2], [torch.nan, 1]):
        with pytest.raises(RuntimeError, match="probabilit"):
            wrapped(torch.tensor([[1.0, 1], row]))
