"""Methods other than `forward` run in ONNX Runtime too."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ortgrad
from tests.eager_check import assert_same, heavy_operators, pair, rand, step


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.SiLU(), nn.Conv2d(4, 6, 3, 2, 1))
        self.decoder = nn.ConvTranspose2d(3, 2, 4, 4)
        self.mix = nn.Parameter(torch.randn(3, 3))
        self.log = []

    def encode(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        return mean, log_variance

    def decode(self, z):
        return self.decoder(torch.einsum("bchw,cd->bdhw", z, self.mix)).sigmoid()

    def draw(self, mean, log_variance):
        return mean + torch.randn(mean.shape) * (log_variance / 2).exp()

    def forward(self, x):
        return self.decode(self.draw(*self.encode(x)))

    def training_step(self, x):
        code = self.encoder(x)
        self.log.append(round(float(code.detach().numpy().tolist()[0][0][0][0]), 2))
        return F.mse_loss(self.decode(code[:, :3]), x)

    def refine(self, x):
        for _ in range(30):
            x = self.decoder(self.encoder(x)[:, :3])
        return x

    def sample(self, count):
        return self.decoder(torch.randn(count, 3, 2, 2))

    def branch(self, x):
        return x @ self.mix if x.sum() > 0 else -x @ self.mix

    def get_encoder(self):
        return self.encoder


class Caller(nn.Module):
    """Calls `use(model, x)` in plain Python."""

    def __init__(self, model, use):
        super().__init__()
        self.model, self.use = model, use

    def forward(self, x):
        return self.use(self.model, x)


@pytest.mark.parametrize(
    ("use", "graphs"),
    [
        (lambda m, x: m.decode(m.draw(*m.encode(x))), 4),
        (lambda m, x: m.training_step(x), 4),
        (lambda m, x: m.refine(x), 5),
        (lambda m, x: m.sample(len(x)), 2),
    ],
    ids=["captured", "with a break", "a sampler's loop", "with no tensor"],
)
@pytest.mark.usefixtures("standard_kernels")
def test_no_product_stays_in_pytorch(use, graphs):
    wrapped, eager = (Caller(model, use) for model in pair(VAE()))
    for count, side in [(2, 8), (3, 12), (5, 16)]:
        x = rand(count, 2, side, side)
        assert_same(step(wrapped, [x], {}), step(eager, [x], {}))
    assert not heavy_operators(wrapped, x)
    assert len(wrapped.model.report().graphs) <= graphs
    assert wrapped.model.log[:3] == eager.model.log
    assert nn.Module._compiled_call_impl is None


def test_a_method_whose_own_products_stay_in_pytorch_says_so():
    x = rand(2, 3)
    refusing = pair(VAE())[0]
    for _ in range(2):
        with pytest.raises(ortgrad.UnsupportedError, match=r"test_methods\.py:\d+: it breaks"):
            refusing.branch(x)
    wrapped, eager = pair(VAE(), "warn")
    with pytest.warns(ortgrad.FallbackWarning, match="does 0% of this call's"):
        assert_same(wrapped.branch(x), eager.branch(x))


def test_methods_that_compute_nothing_are_the_module_s_own():
    wrapped = pair(VAE())[0]
    assert wrapped.get_encoder() is wrapped.module.encoder
    assert wrapped.encode == wrapped.encode
    assert not wrapped.report().graphs


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_compiles_its_own_methods(clone):
    wrapped, eager = pair(VAE())
    z = rand(2, 3, 2, 2)
    wrapped.decode(z)
    copied = clone(wrapped)
    assert_same(copied.decode(z), eager.decode(z))
    assert len(copied.report().graphs) == 1
