"""The norms that stay single operators until lowering."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ortgrad
from ortgrad.ops import norms
from tests.capture.cases import check_cases
from tests.eager_check import check, rand

CASES = {
    "layer": lambda x, w, b: F.layer_norm(x.mT, w.shape, w, b),
    "layer of all": lambda x, w, b: F.layer_norm(x, x.shape, x.cos()),
    "rms": lambda x, w, b: F.rms_norm(x.mT, w.shape, w, 0.3),
    "rms of two axes": lambda x, w, b: F.rms_norm(x, x.shape[1:]),
    "group": lambda x, w, b: F.group_norm(x, 2, w, b, 0.3),
    "group with no weights": lambda x, w, b: F.group_norm(x, 2),
    "a group for each channel": lambda x, w, b: F.group_norm(x, x.shape[1], w, b),
}


@pytest.mark.parametrize(("dtype", "symbolic"), [(torch.float32, True), (torch.float64, False)])
def test_two_derivatives(dtype, symbolic):
    torch.manual_seed(0)
    args = [rand(*shape, dtype=dtype) for shape in ((3, 6, 7), (6,), (6,))]
    check_cases(CASES, args, symbolic=symbolic, order=2)


def test_the_statistics_of_group_norm_have_eager_s_gradient():
    torch.manual_seed(0)
    cases = {"native": lambda x, w, b: torch.native_group_norm(x, w, b, 3, 6, 7, 2, 0.1)}
    check_cases(cases, [rand(3, 6, 7), rand(6), rand(6)])


LAYERS = {
    "layer_norm_grad": lambda: nn.LayerNorm(40),
    "rms_norm_grad": lambda: nn.RMSNorm(40),
    "group_norm_grad": lambda: nn.GroupNorm(2, 6),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_gradient_is_one_operator(name, monkeypatch):
    emitted = []

    def record(*args, **kwargs):
        results = getattr(norms, name)(*args, **kwargs)
        emitted.append(results[0].producer())
        return results

    monkeypatch.setattr(f"ortgrad.gradients.norms.{name}", record)
    check(LAYERS[name](), rand(5, 6, 40))
    assert [node.domain for node in emitted] == ["ortgrad"]


@pytest.mark.parametrize("name", LAYERS)
def test_only_the_input_and_the_statistics_are_saved(name):
    model, x = ortgrad.ORTModule(LAYERS[name](), fallback="never"), rand(50, 6, 40)
    model(x).backward(torch.randn(x.shape))
    assert x.nbytes <= model.report().graphs[0].saved_bytes <= x.nbytes * (1 + 2 / 40)
