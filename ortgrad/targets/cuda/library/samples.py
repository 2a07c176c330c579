"""Small graphs on which each family of library calls is tested before its first use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir import Value
from torch import Tensor

from ortgrad.capture.attention import Kernel, Plan, Signature, as_plan
from ortgrad.capture.symbolic import DTYPES
from ortgrad.capture.translations.recurrent import recurrent_layers
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import OPSET, tensor
from ortgrad.ops import factorizations, grouped_products, pooling
from ortgrad.ops import fourier as transforms
from ortgrad.ops.attention import fused_attend
from ortgrad.ops.ctc import ctc as ctc_loss
from ortgrad.ops.indexing import index_add
from ortgrad.ops.routing import stop_gradient
from ortgrad.ops.scans import running_product


class Sample:
    """A graph under construction, and the tensors for its inputs, which are the same every time."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.op = Builder(ir.Graph((), (), nodes=(), opset_imports={"": OPSET}, name="sample"))
        self.dtype, self.device, self.tensors = dtype, device, list[Tensor]()
        self._generator = torch.Generator().manual_seed(0)

    def add_input(self, data: Any, dtype: torch.dtype | None = None) -> Value:
        """Add an input with this data."""
        self.tensors.append(data := torch.as_tensor(data, dtype=dtype, device="cpu"))
        self.op.graph.inputs.append(tensor(walk.fresh_name("x"), DTYPES[data.dtype], data.shape))
        return self.op.graph.inputs[-1]

    def random(self, *shape: Any, scale: float = 1, offset: Any = 0) -> Value:
        """Add an input with normally distributed data."""
        drawn = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return self.add_input((drawn * scale + offset).to(self.dtype))


def convolution(s: Sample) -> Sequence[Value]:
    window = {"strides": [2, 1], "pads": [1, 0] * 2, "dilations": [1, 2], "group": 2}
    x, w = s.random(2, 8, 7, 6), s.random(16, 4, 3, 2)
    y = s.op.Conv(x, w, **window)
    depthwise = s.op.Conv(x, s.random(8, 1, 3, 2), **window | {"group": 8})
    return y, depthwise, s.op.ConvTranspose(s.random(*y.shape), w, output_padding=[1, 0], **window)


def _kernels(s: Sample) -> list[Kernel]:
    signature = Signature(((2, 2, 40, 16),) * 3, (True,) * 3, s.dtype, s.device, 0.5, False)
    return [Kernel.MATH, *signature.fused_kernels()]


def attention(s: Sample) -> Sequence[Value]:
    """Each attention kernel that the device has, reading a packed projection."""
    op, shape, results = s.op, [2, 40, 2, 16], []
    for kernel in _kernels(s):
        parts = op.Split(s.random(2, 40, 96), [32] * 3, axis=2, _outputs=3)
        masks = [] if kernel is Kernel.FLASH else [s.random(2, 1, 40, 40)]
        if kernel is Kernel.CUDNN:  # It gives a mask no gradient.
            masks = [stop_gradient(op, masks[0])]
        plan = as_plan(s.add_input([Plan(kernel).number]))
        operands = plan, *(op.reshape(x, shape) for x in parts), *masks
        results.append(fused_attend(op, *operands, scale=0.3, causal=not masks, dropout=0.0)[0])
    return results


def dropped_attention(s: Sample) -> Sequence[Value]:
    """Attention with dropout, which has no reference. See `Library._has_consistent_dropout`."""
    results = []
    for kernel in _kernels(s):
        operands = [s.random(2, 40, 2, 16) for _ in range(3)]
        plan = as_plan(s.add_input([Plan(kernel, seed=5).number]))
        results.append(fused_attend(s.op, plan, *operands, scale=0.3, causal=0, dropout=0.5)[0])
    return results


def linear(s: Sample) -> Sequence[Value]:
    rows = s.op.Gemm(s.random(16, 8), s.random(16, 8, scale=0.3), s.random(16), transB=1)
    x, plan = s.op.reshape(rows, [2, 8, 1, 16]), as_plan(s.add_input([Plan(Kernel.MATH).number]))
    return fused_attend(s.op, plan, x, x, x, scale=0.1, causal=0, dropout=0.0)[:1]


def recurrence(s: Sample) -> Sequence[Value]:
    """Two layers in both directions, with biases, and one layer with none."""
    results: list[Value] = []
    for kind, gates, layers, directions in (("LSTM", 4, 2, 2), ("GRU", 3, 1, 1)):
        shapes = [
            shape
            for width in [4, 16][:layers]
            for _ in range(directions)
            for shape in [(8 * gates, width), (8 * gates, 8), *[(8 * gates,)] * (2 * layers - 2)]
        ]
        states = [s.random(layers * directions, 2, 8) for _ in range(1 + (kind == "LSTM"))]
        weights = [s.random(*shape, scale=0.3) for shape in shapes]
        results += recurrent_layers(s.op, kind, s.random(3, 2, 4), states, weights, directions)
    return results


def max_pool(s: Sample) -> Sequence[Value]:
    window = {"kernel": [3, 2], "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0] * 2}
    return pooling.window_max(s.op, s.random(2, 3, 7, 6), indices=1, **window)


def scans(s: Sample) -> Sequence[Value]:
    x = (
        s.random(3, 9)
        if s.dtype.is_floating_point
        else s.add_input([[1, 2, 3], [4, 5, 6]], s.dtype)
    )
    return s.op.CumSum(x, -1), running_product(s.op, x, axis=0)


def scatter_add(s: Sample) -> Sequence[Value]:
    return [index_add(s.op, s.random(5, 3), s.add_input([0, -1, 2, 0, 3]), [4, 3], 0)]


def fourier(s: Sample) -> Sequence[Value]:
    real = transforms.sized_transform(s.op, transforms.real_fourier, [s.random(2, 12)], 1, 5)
    return *real, *transforms.fourier(s.op, s.random(6, 2), s.random(6, 2), axis=0)


def grid_sample(s: Sample) -> Sequence[Value]:
    return [s.op.GridSample(s.random(2, 3, 5, 4), s.random(2, 3, 3, 2, scale=0.6))]


def triangles(s: Sample) -> Sequence[Value]:
    a = s.random(2, 4, 4, offset=8 * torch.eye(4, device="cpu"))
    solution = factorizations.solve_triangular(s.op, a, s.random(2, 4, 3), upper=False, unit=False)
    return solution, factorizations.cholesky(s.op, a)


def ctc(s: Sample) -> Sequence[Value]:
    x = s.op.LogSoftmax(s.random(7, 2, 4), axis=2)
    integers = map(s.add_input, ([1, 2, 2, 3, 1, 0], [0, 3], [7, 5], [3, 2]))
    return ctc_loss(s.op, x, *integers, blank=0, zero_infinity=0)[:1]


def grouped_matmuls(s: Sample) -> Sequence[Value]:
    operands = s.random(9, 4), s.random(3, 4, 5), s.add_input([3, 3, 8])
    return [grouped_products.grouped_product(s.op, *operands, flipped=False)]
