"""torchvision's `roi_align`. Where torchvision is not installed, a plain definition is used."""

import importlib.util

import pytest
import torch

from tests.eager_check import compare, pair, rand


def interpolation(start, end, bins, size, ratio, aligned):
    """The matrix that averages each bin's samples along one axis."""
    length = end - start if aligned else (end - start).clamp(min=1)
    count = ratio if ratio > 0 else max(int((length / bins).ceil()), 0)
    points = start + (torch.arange(bins * count).to(start) + 0.5) * length / bins / max(count, 1)
    weights = (1 - (points.clamp(0, size - 1)[:, None] - torch.arange(size)).abs()).relu()
    weights = weights * ((points >= -1) & (points <= size))[:, None]
    return weights.view(bins, count, size).sum(1) / max(count, 1)


def reference(x, rois, scale, height, width, ratio, aligned):
    y = x.new_zeros(len(rois), x.shape[1], height, width)
    for i, (image, *box) in enumerate(rois):
        left, top, right, bottom = (edge * scale - aligned / 2 for edge in box)
        down = interpolation(top, bottom, height, x.shape[2], ratio, aligned)
        across = interpolation(left, right, width, x.shape[3], ratio, aligned)
        y[i] = down.to(x) @ x[int(image)] @ across.to(x).T
    return y


def backward(ctx, dy):
    x, rois, *settings = ctx.inputs
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return *torch.autograd.grad(reference(x, rois, *settings), x, dy), *[None] * 6


@pytest.fixture(scope="module")
def roi_align():
    if importlib.util.find_spec("torchvision"):
        importlib.import_module("torchvision")
    else:
        schema = (
            "(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
            "SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor"
        )
        made = torch.library.custom_op(
            "torchvision::roi_align", reference, mutates_args=(), schema=schema
        )
        made.register_fake(lambda x, r, _, h, w, *rest: x.new_empty(r.shape[0], x.shape[1], h, w))
        made.register_autograd(
            backward, setup_context=lambda ctx, inputs, output: setattr(ctx, "inputs", inputs)
        )
    return torch.ops.torchvision.roi_align


@pytest.mark.parametrize(
    ("ratio", "aligned", "dtype"), [(2, False, torch.float32), (-1, True, torch.float64)]
)
def test_against_eager(roi_align, ratio, aligned, dtype):
    wrapped, eager = pair(lambda x, rois: roi_align(x, rois, 0.5, 3, 2, ratio, aligned))
    for count, shape in ((5, (2, 3, 9, 8)), (12, (3, 3, 14, 11)), (7, (2, 3, 5, 20))):
        corners = torch.rand(count, 2, dtype=dtype) * 24 - 6  # Some reach outside the image.
        boxes = corners, corners + torch.rand(count, 2) * 20 - 1
        rois = torch.cat([torch.randint(shape[0], (count, 1)), *boxes], 1)
        compare(wrapped, eager, rand(*shape, dtype=dtype), rois)
