"""Quantisation-aware training, with the observers that it uses."""

import functools

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

from tests.eager_check import assert_same, compare, pair, rand, step

pytestmark = pytest.mark.filterwarnings("ignore:.*(reduce_range|is deprecated)")
SIGNED = {"dtype": torch.qint8, "quant_min": -128, "quant_max": 127}
BY_CHANNEL = {**SIGNED, "qscheme": torch.per_channel_symmetric}
AVERAGES = ao.MovingAveragePerChannelMinMaxObserver


class Each(nn.ModuleList):
    def forward(self, x):
        return [quantize(x) for quantize in self]


def plain():
    return [
        ao.FakeQuantize(),
        ao.FakeQuantize(ao.MinMaxObserver, qscheme=torch.per_tensor_symmetric, **SIGNED),
        ao.FakeQuantize(AVERAGES, **BY_CHANNEL),
        ao.FakeQuantize(ao.PerChannelMinMaxObserver, qscheme=torch.per_channel_affine, ch_axis=1),
        ao.default_fixed_qparams_range_neg1to1_fake_quant(),
    ]


def fused():
    return [
        ao.FusedMovingAvgObsFakeQuantize(averaging_constant=0.3),
        ao.FusedMovingAvgObsFakeQuantize(qscheme=torch.per_tensor_symmetric, **SIGNED),
        ao.FusedMovingAvgObsFakeQuantize(AVERAGES, **BY_CHANNEL),
        ao.FusedMovingAvgObsFakeQuantize(AVERAGES, qscheme=torch.per_channel_affine),
    ]


@pytest.mark.parametrize("build", [plain, fused])
def test_statistics_and_switches(build):
    wrapped, eager = pair(Each(build()))
    for switch in (None, None, ao.disable_observer, ao.disable_fake_quant):
        for model in (wrapped, eager) if switch else ():
            model.apply(switch)
        compare(wrapped, eager, rand(4, 6))


def test_the_fused_grid_for_odd_ranges():
    wrapped, eager = pair(Each(fused()[2:]))
    x = torch.randn(600, 5) * torch.logspace(-9, 3, 600)[:, None]
    x[::3], x[1::6], x[5] = x[::3].abs(), -x[1::6].abs(), 0
    assert_same(*(step(model, [x], {}) for model in (wrapped, eager)))
    for ours, theirs in zip(wrapped.module, eager, strict=True):
        assert torch.equal(ours.scale, theirs.scale)


@pytest.mark.slow
def test_learnable():
    make = functools.partial(_LearnableFakeQuantize, use_grad_scaling=True)
    wrapped, eager = pair(
        Each([make(ao.MovingAverageMinMaxObserver), make(AVERAGES, channel_len=4, **BY_CHANNEL)])
    )
    for mode in ("enable_static_estimate", "enable_param_learning"):
        for layer in (*wrapped.module, *eager):
            getattr(layer, mode)()
        compare(wrapped, eager, rand(4, 6))


@pytest.mark.slow
@pytest.mark.parametrize("version", [0, 1])
def test_a_prepared_model(version):
    model = nn.Sequential(
        ao.QuantStub(), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3), ao.DeQuantStub(),
    )  # fmt: skip
    model.qconfig = ao.get_default_qat_qconfig("x86", version)
    wrapped, eager = pair(ao.prepare_qat(ao.fuse_modules_qat(model, ["1", "2", "3"])))
    for shape in ((2, 3, 6, 6), (3, 3, 7, 7), (4, 3, 5, 5)):
        compare(wrapped, eager, rand(*shape))
