"""What is saved, what is computed again, and when it is freed."""

import math
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import ortgrad
from benchmarks.workloads import LanguageModel, Residual
from ortgrad.passes import split, stages
from ortgrad.runtime.session import Session
from tests.eager_check import Lambda, assert_same, rand, step


def language_model():
    model = LanguageModel(50, 32, 3, 16).eval()
    return model, lambda batch: (torch.randint(50, (batch, 16)), torch.randint(50, (batch, 16)))


def convolutions():
    model = nn.Sequential(Residual(4, 4, 1), Residual(4, 8, 2), Residual(8, 8, 1))
    return model, lambda batch: (rand(batch, 4, 8, 8),)


def recurrent():
    model = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.GRU(16, 16, 2))
    return model, lambda batch: (rand(9, batch, 8),)


def saved_bytes(model, *args):
    sizes = {}

    def pack(x):
        if not isinstance(x._base if x._base is not None else x, nn.Parameter):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        model(*args)
    return sum(sizes.values())


@pytest.fixture(autouse=True)
def small_tensors_count(monkeypatch):
    monkeypatch.setattr(split, "_WORTH_DROPPING", 0)
    monkeypatch.setattr(stages, "MIN_STAGE_BYTES", 1)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("build", [language_model, convolutions, recurrent])
@pytest.mark.usefixtures("either_kernels")
@pytest.mark.sampled(3)
def test_gradients_are_eager_s(build, recompute):
    torch.manual_seed(0)
    model, batch = build()
    eager = build()[0]
    eager.load_state_dict(model.state_dict())
    wrapped = ortgrad.ORTModule(model, fallback="never", recompute=recompute)
    for size in (4, 6):
        args = batch(size)
        assert_same(step(wrapped, args, {}), step(eager, args, {}))


@pytest.mark.usefixtures("either_kernels")
def test_how_much_is_saved():
    model, batch = language_model()
    args = batch(4)
    eager = saved_bytes(model, *args)
    usual, frugal = (
        saved_bytes(ortgrad.ORTModule(model, fallback="never", recompute=recompute), *args)
        for recompute in (False, True)
    )
    assert usual < 0.9 * eager
    assert frugal < 0.25 * eager


@pytest.mark.parametrize("special", [0.0, math.inf, math.nan])
@pytest.mark.parametrize("activation", [functional.gelu, functional.silu])
def test_a_maximum_of_recomputed_values_has_eager_s_gradient(activation, special):
    model = Lambda(lambda x, w: activation(x @ w).amax(1).exp())
    args = rand(40, 8), rand(8, 40)
    args[0].data[3, 2] = special
    wrapped = ortgrad.ORTModule(model, fallback="never", recompute=True)
    assert_same(step(wrapped, args, {}), step(model, args, {}))


@pytest.mark.usefixtures("either_kernels")
def test_recomputed_dropout_keeps_its_mask():
    model = Lambda(lambda x, w: functional.dropout(x.tanh() @ w, 0.5).square())
    args = rand(30, 8), rand(8, 20)
    usual, frugal = (ortgrad.ORTModule(model, fallback="never", recompute=r) for r in (False, True))
    assert_same(step(frugal, args, {}), step(usual, args, {}))


@pytest.mark.parametrize("retain", [False, True])
@pytest.mark.usefixtures("either_kernels")
def test_each_stage_frees_what_it_has_read(retain, monkeypatch):
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(9)))
    wrapped = ortgrad.ORTModule(layers, fallback="never")
    y = wrapped(torch.randn(4096, 8)).sum()
    # Capsules allow no weak references, so compare reference counts with a fresh object's.
    held = [object(), *y.grad_fn.next_functions[0][0].state[1]]
    alive, run = [], Session.run

    def counting(*args):
        alone, *counts = map(sys.getrefcount, held)
        alive.append(sum(count > alone for count in counts))
        return run(*args)

    monkeypatch.setattr(Session, "run", counting)
    y.backward(retain_graph=retain)
    assert len(alive) > 3
    assert alive[0] == 8
    assert alive[-1] == 8 if retain else alive[-1] <= 2
