"""Layers with symbolic sizes, second derivatives, and the paths that `module_db` does not take."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils._pytree import tree_leaves

from tests.eager_check import assert_same, check, compare, fresh, pair, rand, step
from tests.sweeps.op_db import SameMasks


def images(x):
    return [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.adaptive_avg_pool2d(x, 3),
        F.adaptive_max_pool2d(x, 3),
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, (5, 6)),
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        F.interpolate(x, (5, 6), mode="bicubic", antialias=True),
        F.pad(x, [2, -1, 1, 3], "reflect"),
        F.pad(x, [2, 1, 1, 0], "circular"),
        F.pixel_shuffle(x, 2),
        F.unfold(x, 3, padding=1, stride=2),
        F.group_norm(x, 2),
        F.affine_grid(x[:, 0, :2, :3], [x.shape[0], 1, 3, 4], False),
    ]


def dynamic(x, *axes):
    torch._dynamo.mark_dynamic(x, axes)
    return x


def compilations(wrapped):
    return len(wrapped.report().graphs)


def test_images_of_any_size():
    wrapped, eager = pair(images)
    wrapped(dynamic(rand(2, 4, 9, 11), 0, 2, 3))
    for shape in [(3, 4, 13, 15), (5, 4, 11, 17)]:
        compare(wrapped, eager, rand(*shape))
    assert compilations(wrapped) == 1


def test_bags_of_any_size():
    wrapped, eager = pair(nn.EmbeddingBag(9, 4, mode="max"))
    for count in (2, 3, 5):
        compare(wrapped, eager, torch.randint(9, [count * 4]), torch.arange(count) * 3)


RECURRENT = {
    "LSTM": lambda: nn.LSTM(3, 4, 2, batch_first=True),
    "projected": lambda: nn.LSTM(3, 4, bidirectional=True, proj_size=2),
    "GRU": lambda: nn.GRU(3, 4, bias=False),
    "RNN": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


@pytest.mark.parametrize("kind", RECURRENT)
def test_one_graph_serves_sequences_of_any_length(kind):
    wrapped, eager = pair(RECURRENT[kind]())
    wrapped(dynamic(rand(5, 6, 3), 0, 1))
    for shape in [(7, 2, 3), (30, 20, 3)]:
        compare(wrapped, eager, rand(*shape))
    assert compilations(wrapped) == 1


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_recurrent_layers_without_gradients(layer, dtype):
    x = torch.randn(5, 2, 3, dtype=dtype)
    x[3, 0, 0] = torch.nan
    with torch.no_grad():
        check(layer(3, 4, bidirectional=True, dtype=dtype), x)


@pytest.mark.usefixtures("either_kernels")
def test_dropout_between_recurrent_layers():
    wrapped, eager = pair(nn.GRU(3, 4, 3, dropout=0.4, batch_first=True))
    x = rand(2, 5, 3)
    with SameMasks():
        expected = step(eager, [x], {})
    assert_same(step(wrapped, [x], {}), expected)


def second_derivative(model, x):
    x = fresh(x)
    loss = sum(y.sin().sum() for y in tree_leaves(model(x)) if y.requires_grad)
    (dx,) = torch.autograd.grad(loss, x, create_graph=True)
    return dx, torch.autograd.grad(dx.square().sum(), [x, *model.parameters()], allow_unused=True)


def pools(x):
    resized = F.interpolate(x, (5, 9), mode="bilinear")
    return F.max_pool2d(x, 3, 2), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 3), resized


def activations(x):
    functions = F.elu, F.gelu, F.silu, F.mish, F.softplus, F.logsigmoid, F.hardswish, F.glu
    return [function(x) for function in functions], F.layer_norm(x, [6])


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: pools, (2, 2, 7, 8)),
        (lambda: activations, (3, 6)),
        (lambda: nn.LSTM(3, 4), (4, 2, 3)),
        (lambda: nn.GRU(3, 4), (4, 2, 3)),
    ],
    ids=["pools", "activations", "LSTM", "GRU"],
)
def test_second_derivatives(make, shape):
    x = rand(*shape)
    assert_same(*(second_derivative(model, x) for model in pair(make())))


@pytest.mark.parametrize(
    "reparametrize", [parametrizations.weight_norm, parametrizations.spectral_norm]
)
def test_reparametrized_weights(reparametrize):
    wrapped, eager = pair(reparametrize(nn.Conv1d(3, 4, 2)))
    for _ in range(2):
        compare(wrapped, eager, rand(2, 3, 5))


def test_embedding_renormalizes_and_scales_by_frequency():
    layer = nn.Embedding(7, 4, padding_idx=2, max_norm=1.0, scale_grad_by_freq=True)
    check(layer, torch.tensor([[1, 2, 1], [5, 1, 5]]))


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_inference_path_of_an_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 6, batch_first=True, norm_first=norm_first).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3], [1]])
    future = torch.ones(5, 5, dtype=torch.bool).triu(1)
    wrapped, eager = pair(layer)
    with torch.no_grad():
        compare(wrapped, eager, torch.randn(3, 5, 8), None, padding)
        compare(wrapped, eager, torch.randn(3, 5, 8), future, padding)


def test_attention_with_groups_and_a_row_that_sees_nothing():
    mask = torch.rand(5, 6) < 0.7
    mask[2] = False
    tensors = rand(2, 4, 5, 3), rand(2, 2, 6, 3), rand(2, 2, 6, 3)
    check(F.scaled_dot_product_attention, *tensors, mask, enable_gqa=True)


def test_convolutions_that_onnx_has_no_attributes_for():
    def convolve(x, w, b):
        padded = F.conv_transpose1d(x, w, b, padding=1, output_padding=2, dilation=3)
        return padded, torch.conv_tbc(x, w, b[:2], 1)

    check(convolve, rand(4, 3, 3), rand(3, 3, 2), rand(3))
