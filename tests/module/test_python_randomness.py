"""Python's and NumPy's generators draw as in eager, and no file keeps one draw."""

import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import ortgrad
from tests.eager_check import assert_same

SHARED = random.Random()


class Drawing(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.own = draw, random.Random(1)
        self.held = types.SimpleNamespace(new=np.random.default_rng(2))
        self.old = [np.random.RandomState(3)]

    def forward(self, x):
        return x * self.draw(self)


def reseeded(_):
    first = random.random()
    random.seed(5)
    np.random.seed(6)
    return first + random.random() + np.random.rand()


def shuffled(self):
    items = [1, 2, 3, 4]
    random.shuffle(items)
    self.own.shuffle(items)
    return items[0] + random.choice(items) + random.sample(items, 2)[0]


DRAWS = {
    "uniform": lambda _: random.uniform(1, 2),
    "in turn": lambda _: random.randint(1, 99) + random.gauss(0, 1) * random.random(),
    "own": lambda self: self.own.randint(0, 99) + self.own.random(),
    "global": lambda _: SHARED.uniform(1, 2),
    "shuffled": shuffled,
    "reseeded": reseeded,
    "numpy": lambda _: torch.from_numpy(np.random.uniform(size=2)),
    "numpy's scalar": lambda _: np.random.randint(1, 99) + np.random.beta(1, 1),
    "generator": lambda self: self.held.new.random(),
    "state": lambda self: self.old[0].rand(),
}
UNSEEDED = {
    "python": lambda _: random.Random().random(),
    "system": lambda _: random.SystemRandom().random(),
    "numpy": lambda _: np.random.default_rng().random(),
}


def calls(model):
    for generator in (random, np.random, SHARED):
        generator.seed(4)
    torch.manual_seed(4)
    results = [model(torch.ones(2, dtype=torch.int64)) for _ in range(3)]
    return results, torch.tensor([random.random(), np.random.rand()]), torch.rand(1)


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_the_wrapper_draws_what_eager_does(draw):
    with pytest.warns(ortgrad.FallbackWarning):
        actual = calls(ortgrad.ORTModule(Drawing(draw)))
    assert_same(actual, calls(Drawing(draw)))


def test_integers_of_the_random_module_stay_in_a_whole_graph():
    def draw(_):
        return torch.tensor([1, 2]) * random.randint(1, 99) - random.randrange(2, 50, 2)

    actual = calls(ortgrad.ORTModule(Drawing(draw), fallback="never"))
    assert_same(actual, calls(Drawing(draw)))


@pytest.mark.parametrize("draw", UNSEEDED.values(), ids=UNSEEDED)
def test_an_unseeded_generator_is_new_at_each_call(draw):
    model = ortgrad.ORTModule(Drawing(draw))
    with pytest.warns(ortgrad.FallbackWarning):
        assert len({model(torch.ones((), dtype=torch.float64)).item() for _ in range(3)}) == 3


@pytest.mark.parametrize("draw", [*DRAWS.values(), *UNSEEDED.values()])
def test_an_exporter_refuses_a_draw(draw, tmp_path):
    random.seed(0)
    with pytest.raises(ortgrad.UnsupportedError, match="Python's or NumPy's generator"):
        ortgrad.export_gradients(Drawing(draw), (torch.ones(2),), tmp_path / "f.onnx", wrt=["x"])


def test_an_idle_or_freshly_seeded_generator_is_exported(tmp_path):
    module = Drawing(lambda _: random.Random(1).random())
    ortgrad.export_gradients(module, (torch.ones(2),), tmp_path / "f.onnx", wrt=["x"])
