"""Estimating an operator's arithmetic, to report what share of a model falls back to PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ortgrad.torch_internals import pytree, size_hint

# The position of the operand whose last axis a product sums over.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "matmul", "linear", "grouped_mm"), 0),
    "grouped_mm_fallback": 0,  # transformers calls it in place of grouped_mm while compiled.
    **dict.fromkeys(("addmm", "addmv", "addbmm", "baddbmm"), 1),
}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu", "mkldnn_rnn_layer", "cudnn_rnn")
_FACTORIZATIONS = ("linalg_", "cholesky", "svd", "geqrf")


def work_of(func: Any, args: Sequence[Any], result: Any) -> int:
    """The number of multiplications in a heavy operator, or of result elements in any other."""
    name = getattr(func, "overloadpacket", func).__name__.strip("_")
    results = [y for y in pytree.tree_leaves(result) if _is_dense(y)]
    operands = [x for x in pytree.tree_leaves(args) if _is_dense(x)]
    if getattr(func, "is_view", False) or name == "unsafe_view" or not results:
        return 0
    count = _count(results[0].shape)
    if len(operands) >= 2:
        if name in _PRODUCTS:
            return count * _count(operands[_PRODUCTS[name]].shape[-1:])
        if name.startswith("conv") and "convert" not in name:
            transposed = "transpose" in name or (name == "convolution" and args[6])
            return (_count(operands[0].shape) if transposed else count) * _count(
                operands[1].shape[1:]
            )
        if "scaled_dot_product" in name:
            return (_count(operands[0].shape) + count) * _count(operands[1].shape[-2:-1])
        if name in _RECURRENT:
            weights = sum(_count(x.shape) for x in operands[1:] if x.dim() == 2)
            return _count(operands[0].shape[:-1]) * weights
    if operands and name.startswith(("fft", "stft")):
        return count * _count(operands[0].shape[-1:]).bit_length()
    if operands and name.startswith(_FACTORIZATIONS) and "norm" not in name:
        return _count(operands[0].shape) * _count(operands[0].shape[-1:])
    return count


def is_heavy(name: str) -> bool:
    """Whether a PyTorch function is a product, a convolution, attention or a transform."""
    kinds = ("conv", "fft", "stft", "einsum", "tensordot", "scaled_dot_product", *_RECURRENT)
    return name.strip("_") in _PRODUCTS or name.startswith(kinds)


def _is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.is_nested


def _count(shape: Sequence[Any]) -> int:
    return math.prod(map(size_hint, shape))
