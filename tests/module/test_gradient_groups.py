"""A large model's gradients reach autograd group by group."""

import pytest
import torch
from torch import nn

from ortgrad.engine import backward, gradient_groups
from ortgrad.passes import stages
from ortgrad.runtime.session import RunError
from tests.eager_check import assert_same, compare, pair, rand


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(6))
        self.aside = nn.Linear(32, 2)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x, self.aside(x)


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch, tmp_path):
    monkeypatch.setenv("ORTMODULE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gradient_groups, "MIN_GRADIENT_BYTES", 2**10)
    monkeypatch.setattr(stages, "MIN_GRADIENT_BYTES", 2**10)
    monkeypatch.setattr(stages, "MIN_STAGE_BYTES", 2**12)


def gradients(model):
    return [p.grad for p in model.parameters()]


def test_a_weight_is_updated_before_the_earlier_layers_have_run(monkeypatch):
    def update(weight):
        events.append("update")
        weight.detach().sub_(weight.grad)

    def advance(due, values):
        events.extend("stage" for _ in due)
        run(due, values)

    events, x, run, models = [], rand(5, 32), backward._run_stages, pair(Tower())
    monkeypatch.setattr(backward, "_run_stages", advance)
    for model in models:
        events.clear()
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(update)
        model(x)[0].sum().backward()
        assert model is models[1] or "stage" in events[events.index("update") :]
    assert_same(*([list(m.parameters()), gradients(m)] for m in models))


def test_tied_weights():
    tower = Tower()
    tower.layers[4].weight = tower.layers[1].weight
    compare(*pair(tower), rand(5, 32))


def test_partial_repeated_and_second_passes():
    def passes(model):
        weights, y = list(model.parameters())[:-2], model(x)[0].square().sum()
        found = [torch.autograd.grad(y, weights[i], retain_graph=True) for i in (-1, 4, 0)]
        first = torch.autograd.grad(y, [x, *weights], create_graph=True)
        sum(d.square().sum() for d in first).backward()
        return found, first, gradients(model)

    x = rand(5, 32)
    assert_same(*map(passes, pair(Tower())))


def test_pytorch_finishes_a_pass_whose_last_stage_fails(monkeypatch):
    def advance(due, values):
        if due and wrapped.layers[-1].weight.grad is not None:
            raise RunError("out of memory")
        run(due, values)

    x, run = rand(5, 32), backward._run_stages
    wrapped, eager = pair(Tower(), fallback="warn")
    monkeypatch.setattr(backward, "_run_stages", advance)
    with pytest.warns(UserWarning, match="out of memory"):
        wrapped(x)[0].sum().backward()
    eager(x)[0].sum().backward()
    assert_same(gradients(wrapped), gradients(eager))
