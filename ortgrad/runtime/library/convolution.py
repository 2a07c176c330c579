"""Convolutions and their gradients, by the kernels that eager would choose."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.backends import cudnn

from ortgrad import torch_internals as internals
from ortgrad.runtime.library.results import Tensors, copy_results
from ortgrad.torch_internals import aten


def forward(
    x: Tensor,
    w: Tensor,
    *,
    out: list[Tensor],
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    group: int,
    output_padding: list[int] | None = None,
) -> None:
    """A convolution, which is transposed if `output_padding` is given."""
    (y,), transposed = out, output_padding is not None
    if len(strides) == 1:  # cuDNN takes it as an image of one row.
        x, w, y = x.unsqueeze(2), w.unsqueeze(2), y.unsqueeze(2)
        strides, pads, dilations = [1, *strides], [0, *pads], [1, *dilations]
        output_padding = output_padding and [0, *output_padding]
    window = strides, pads, dilations, transposed, output_padding or [0] * len(pads), group
    backend = internals.convolution_backend(x, w, None, *window)
    # `convolution` always allocates its result. Two of its backends can write in place.
    if backend == "Cudnn":
        deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        flags = cudnn.benchmark, deterministic, cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
        aten.cudnn_convolution.out(x, w, pads, strides, dilations, group, *flags, out=y)
    elif backend == "CudaDepthwise2d" and y.is_contiguous():
        aten._conv_depthwise2d.out(x, w, w.shape[2:], None, strides, pads, dilations, out=y)
    else:
        copy_results([y], [aten.convolution.default(x, w, None, *window)])


def backward(
    dy: Tensor,
    x: Tensor | None,
    w: Tensor | None,
    *,
    out: Tensors,
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    group: int,
) -> None:
    """The gradients of `x` and `w`. If an operand is absent, only its shape is needed."""
    dx, dw = out
    given = dx if x is None else x, dw if w is None else w
    window = strides, pads, dilations, False, [0] * len(pads), group
    wanted = [dx is not None, dw is not None, False]
    copy_results(out, aten.convolution_backward.default(dy, *given, None, *window, wanted)[:2])
