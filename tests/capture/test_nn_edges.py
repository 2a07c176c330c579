"""Ties, kinks and non-finite values, which PyTorch's own samples for its layers leave out."""

import math

import pytest
import torch
from torch.nn import functional as F

from tests.eager_check import check, compare, pair, rand

NAN, INF, LOWEST = math.nan, math.inf, torch.finfo().min
ACTIVATIONS = [
    F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.gelu, F.silu, F.mish, F.hardswish,
    F.hardsigmoid, F.hardtanh, F.softplus, F.logsigmoid, F.softsign, F.hardshrink, F.softshrink,
    F.rrelu,
    lambda x: F.celu(x, 0.3),
    lambda x: F.celu(x, -7.3),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.threshold(x, 0.5, 0.1),
    lambda x: F.prelu(x, torch.full([1], 0.3, dtype=x.dtype)),
]  # fmt: skip


def each(functions, *tensors):
    """Check several functions in one compilation, each on its own copies of the inputs."""
    count = len(tensors)

    def calls(*copies):
        return [f(*copies[i * count : (i + 1) * count]) for i, f in enumerate(functions)]

    return check(calls, *tensors * len(functions))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_activations_at_their_kinks(dtype):
    points = [0.0, 0.5, 1, 3, 6, 0.37, 12, 20, 25]
    each(ACTIVATIONS, torch.tensor([points, [-p for p in points]], dtype=dtype).requires_grad_())


def test_activations_of_extremes():
    each(ACTIVATIONS, torch.tensor([NAN, 1e30, -1e30, 100, -100]).repeat(8))


MAX_POOLS = [
    lambda x: F.max_pool2d(x, 2),
    lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
    lambda x: F.max_pool2d(x, 2, 3, 1, 2, ceil_mode=True, return_indices=True),
    lambda x: F.max_pool1d(x[0], 2, 1, 1, return_indices=True),
    lambda x: F.max_pool3d(x, 2, padding=1, return_indices=True),
    lambda x: F.adaptive_max_pool2d(x, (4, 1), return_indices=True),
    lambda x: F.adaptive_max_pool2d(x, (3, 2), return_indices=True),
    lambda x: F.fractional_max_pool2d(x, 2, (4, 3), return_indices=True),
]


def test_max_pools_at_ties_and_non_finite_values():
    ties = torch.randint(3, (2, 3, 6, 8)).float()
    wrapped, eager = pair(
        lambda *copies: [pool(x) for pool, x in zip(MAX_POOLS, copies, strict=True)]
    )
    for value, share in [(0, 0), (NAN, 0.2), (INF, 0.3), (-INF, 0.8), (LOWEST, 0.8)]:
        x = ties.masked_fill(torch.rand_like(ties) < share, value)
        compare(wrapped, eager, *[x.requires_grad_()] * len(MAX_POOLS))
    compare(wrapped, eager, *[ties.masked_fill(ties == 2, NAN)] * len(MAX_POOLS))


def test_a_nan_reaches_only_the_outputs_that_read_it():
    x = torch.randn(1, 2, 9, 11)
    x[0, 0, 4, 5] = NAN
    functions = [
        lambda x: F.adaptive_avg_pool2d(x, (4, 5)),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.interpolate(x, (5, 6), mode="bilinear", antialias=True),
        lambda x: F.interpolate(x, (14, 16), mode="bilinear"),
        lambda x: F.interpolate(x[0], 16, mode="linear"),
        lambda x: F.fold(F.unfold(x, 3, padding=1), (9, 11), 3, padding=1),
    ]
    each(functions, x.requires_grad_())


def test_average_pools_whose_last_window_overhangs():
    functions = [
        lambda x: F.avg_pool2d(x, 3, 2, 1, True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
        lambda x: F.avg_pool2d(x, 3, 2, 1, True, False, 5),
        lambda x: F.avg_pool2d(x, 2, 3, 1, True),
        lambda x: F.avg_pool2d(x, 4, 3, 0, True),
    ]
    each(functions, rand(2, 2, 6, 8))


def test_nearest_neighbours_are_rounded_as_in_pytorch():
    functions = [
        lambda x, size=size, mode=mode: F.interpolate(x, size, mode=mode)
        for size in (6, 46, 78, 26 * 3, 26 * 41)
        for mode in ("nearest", "nearest-exact")
    ]
    each(functions, rand(1, 1, 26))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scales_that_the_sizes_do_not_determine(dtype):
    functions = [
        lambda x, mode=mode, smooth=smooth: F.interpolate(
            x, scale_factor=(1.35, 0.37), mode=mode, antialias=smooth
        )
        for mode in ("bilinear", "bicubic")
        for smooth in (False, True)
    ]
    each(functions, rand(1, 2, 7, 12, dtype=dtype))


def test_grid_sample_on_pixels_and_far_outside():
    line = torch.tensor([-7.3, -1.5, -1.25, -1, -0.75, -0.5, 0, 0.25, 1, 1.1, 3])
    grid = torch.cartesian_prod(line, line).reshape(1, 11, 11, 2)
    functions = [
        lambda x, grid, settings=settings: F.grid_sample(x, grid, *settings)
        for settings in [
            ("bilinear", "zeros", False),
            ("bilinear", "border", True),
            ("bilinear", "reflection", False),
            ("nearest", "reflection", False),
            ("nearest", "reflection", True),
            ("bicubic", "border", False),
        ]
    ]
    each(functions, rand(1, 2, 4, 5), grid.requires_grad_())


def test_grid_sample_of_points_that_are_not_finite():
    """Forwards only: PyTorch's own backward kernel crashes on them."""
    grid = torch.tensor([[[[NAN, 0], [0, INF], [-1e12, 0], [0.3, 0.3]]]])
    settings = [("bilinear", "zeros"), ("bilinear", "border"), ("nearest", "zeros")]
    each(
        [lambda x, s=s: F.grid_sample(x, grid, *s, False) for s in settings],
        torch.randn(1, 2, 4, 5),
    )


def test_affine_grid():
    functions = [
        lambda theta: F.affine_grid(theta[:, :2, :3], [2, 1, 3, 4], False),
        lambda theta: F.affine_grid(theta[:, :2, :3], [2, 1, 3, 4], True),
        lambda theta: F.affine_grid(theta, [2, 1, 2, 1, 4], False),
    ]
    each(functions, rand(2, 3, 4, dtype=torch.float64))


def test_losses_at_their_kinks():
    x = torch.tensor([[0.0, 1, -1, 2], [1, 1, 0, -2]], requires_grad=True)
    classes, labels = torch.tensor([1, 0]), torch.tensor([[1, 3, -1, 0], [0, 0, 2, -1]])
    functions = [
        lambda x: F.l1_loss(x, torch.zeros_like(x)),
        lambda x: F.huber_loss(x, torch.zeros_like(x)),
        lambda x: F.smooth_l1_loss(x, torch.zeros_like(x), beta=2),
        lambda x: F.multi_margin_loss(x, classes),
        lambda x: F.multilabel_margin_loss(x, labels),
        lambda x: F.binary_cross_entropy_with_logits(x * 100, torch.ones_like(x)),
        lambda x: F.binary_cross_entropy(x.clamp(0, 1), torch.ones_like(x)),
        *(lambda x, p=p: F.pdist(torch.cat([x, x, x * 0]), p) for p in (0.5, 1, 2, 3, INF)),
    ]
    each(functions, x)


def test_bags_that_tie_or_are_empty():
    weight = torch.tensor([[1.0, NAN], [1, 2], [0, 2], [5, 5]], requires_grad=True)
    indices, offsets = torch.tensor([1, 0, 2, 0, 1, 3, 3, 2, 1]), torch.tensor([0, 3, 3, 6, 7, 9])
    functions = [
        lambda w, mode=mode: F.embedding_bag(indices, w, offsets, mode=mode, padding_idx=3)
        for mode in ("sum", "mean", "max")
    ]
    each(functions, weight)


def test_fake_quantization_at_halves_and_bounds():
    x = (torch.arange(-24, 24) / 8).reshape(3, 16)
    scales, zeros = torch.tensor([0.25, 0.5, 0.1]), torch.tensor([1, 0, -2], dtype=torch.int32)
    functions = [
        lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, 0.25, 1, -4, 5),
        lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, scales[:1], zeros[:1], -4, 5),
        lambda x, s, z: torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -4, 5),
        lambda x, s, z: torch.fake_quantize_per_channel_affine(x, scales, zeros + 0.3, 0, -4, 5),
        lambda x, s, z: torch._fake_quantize_learnable_per_tensor_affine(x, s[:1], z[:1], -4, 5),
        lambda x, s, z: torch._fake_quantize_learnable_per_channel_affine(x, s, z, 0, -4, 5, 0.3),
    ]
    each(functions, *(t.clone().requires_grad_() for t in (x, scales, zeros + 0.3)))


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.layer_norm(x, x.shape[2:]),
        lambda x: F.group_norm(x, 2),
        lambda x: F.batch_norm(x, None, None, training=True),
    ],
)
def test_norms_of_a_large_mean_are_as_accurate_as_eager(norm):
    x = torch.randn(4, 4, 4096, generator=torch.Generator().manual_seed(0)) + 1000
    wrapped, eager = pair(norm)
    ours, theirs = ((model(x) - eager(x.double())).abs().max() for model in (wrapped, eager))
    assert ours < 3 * theirs


def test_norms_keep_their_epsilon_in_float64():
    functions = [
        lambda x: F.layer_norm(x, [5], x[0, 0], x[0, 1], 0.3),
        lambda x: F.rms_norm(x, [5], eps=0.3),
        lambda x: F.group_norm(x, 2, eps=0.3),
        lambda x: F.instance_norm(x, eps=0.3),
    ]
    each(functions, rand(3, 4, 5, dtype=torch.float64))
