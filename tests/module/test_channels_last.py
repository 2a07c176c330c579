"""Models whose images stay channels-last between their convolutions."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortgrad
from tests.eager_check import Lambda, assert_same, assert_same_step, check, compare, pair, rand


class Between(nn.Module):
    def __init__(self, middle, channels=6):
        super().__init__()
        self.first, self.middle = nn.Conv2d(3, 6, 3, padding=1), middle
        self.last = nn.Conv2d(channels, 4, 2)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.squeeze, self.scale = nn.Conv2d(6, 6, 1), nn.Parameter(torch.randn(6, 1, 1))

    def forward(self, x):
        return x + self.scale * x * self.squeeze(x.mean((2, 3), keepdim=True)).sigmoid()


class ConvNeXt(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(6, 6, 7, padding=3, groups=6)
        self.rest = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 6))

    def forward(self, x):
        return x + self.rest(self.mix(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _shaken(layer):
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return layer


MIDDLES = {
    "batch norm": lambda: nn.Sequential(_shaken(nn.BatchNorm2d(6)), nn.SiLU()),
    "frozen batch norm": lambda: _shaken(nn.BatchNorm2d(6)).eval(),
    "group norm": lambda: _shaken(nn.GroupNorm(2, 6)),
    "instance norm": lambda: _shaken(nn.InstanceNorm2d(6, affine=True, track_running_stats=True)),
    "max pool": lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
    "average pool": lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "bilinear": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "transposed": lambda: nn.ConvTranspose2d(6, 6, 3, 2, 1, output_padding=1, groups=2),
    "reflection": lambda: nn.Conv2d(6, 6, 3, padding=(2, 1), padding_mode="reflect"),
    "prelu": lambda: _shaken(nn.PReLU(6)),
    "gate": Gate,
    "convnext": ConvNeXt,
    "halves": lambda: Lambda(lambda x: torch.cat([x[:, 3:].softmax(1), x.chunk(2, 1)[0]], 1)),
}


def _transposes(wrapped):
    graph = wrapped.report().graphs[-1]
    return graph.forward.get("Transpose", 0) + graph.backward.get("Transpose", 0)


@pytest.mark.parametrize("name", MIDDLES)
@pytest.mark.sampled(4)
def test_layers_between_convolutions(name):
    wrapped, eager = pair(Between(MIDDLES[name]()))
    for shape in ((2, 3, 8, 7), (3, 3, 5, 12), (4, 3, 9, 9)):
        compare(wrapped, eager, rand(*shape))


@pytest.mark.parametrize("name", ["batch norm", "group norm", "max pool", "nearest", "halves"])
def test_the_layout_changes_only_at_the_edges(name):
    if ortgrad.runtime.bridge.obstacle():
        pytest.skip("no generated kernels")
    plain, model = (check(Between(m), rand(2, 3, 8, 7)) for m in (nn.Tanh(), MIDDLES[name]()))
    assert _transposes(model) == _transposes(plain)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_results_have_eager_s_strides(layout):
    models = pair(Between(nn.BatchNorm2d(6)).to(memory_format=layout))
    x, strides = rand(2, 3, 8, 7).detach().contiguous(memory_format=layout), []
    for model in models:
        (y := model(given := x.clone().requires_grad_())).sum().backward()
        strides.append([t.stride() for t in (y, given.grad, *(p.grad for p in model.parameters()))])
    assert strides[0] == strides[1]


@pytest.mark.parametrize("name", ["batch norm", "group norm", "max pool", "transposed"])
@pytest.mark.sampled(1)
def test_second_derivatives(name):
    found, x = [], rand(2, 3, 6, 7, dtype=torch.float64)
    for model in pair(Between(MIDDLES[name]()).double()):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), next(model.parameters())))
    assert_same(*found)


@pytest.mark.parametrize("axes", [1, 3])
def test_other_ranks(axes):
    conv, up, norm, pool = (
        getattr(nn, f"{name}{axes}d") for name in ("Conv", "ConvTranspose", "BatchNorm", "MaxPool")
    )
    model = nn.Sequential(conv(2, 5, 3, dilation=2), norm(5), pool(2), up(5, 3, 2, stride=2))
    check(model, rand(2, 2, *[9, 8, 10][:axes]))


def test_half_precision():
    wrapped, eager = pair(Between(nn.AvgPool2d(2)).bfloat16())
    x = rand(2, 3, 8, 8, dtype=torch.bfloat16)
    assert_same_step(wrapped, eager, (x,), precision=torch.bfloat16)


def test_a_large_mean_does_not_swamp_the_variance():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))
    nn.init.ones_(model[0].weight), nn.init.zeros_(model[0].bias)
    x = torch.randn(4, 1, 300, 300) + 1000
    exact = copy.deepcopy(model).double()
    actual, expected = ortgrad.ORTModule(model, fallback="never")(x), exact(x.double())
    assert (actual - expected).abs().max() < 1e-4  # The mean itself is rounded to 6e-5.
    assert_same(model[1].running_var, exact[1].running_var.float())


def test_a_train_step():
    class Loss(Between):
        def forward(self, x):
            return F.softplus(super().forward(x)).mean()

    model = Loss(nn.Sequential(nn.BatchNorm2d(6), nn.MaxPool2d(2)))
    eager = copy.deepcopy(model)
    step = ortgrad.TrainStep(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
    optimizer = torch.optim.SGD(eager.parameters(), 0.1, 0.9)
    for x in torch.randn(3, 2, 3, 8, 8):
        step(x)
        optimizer.zero_grad()
        eager(x).backward()
        optimizer.step()
    assert_same(model.state_dict(), eager.state_dict())
