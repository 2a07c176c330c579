"""Random operators. PyTorch's generator draws the numbers, and the graph takes them as inputs.

ONNX Runtime's own random operators fix their seed when a session starts, so they could follow
neither `torch.manual_seed` nor a checkpoint's replay.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from onnx_ir import Value

from ortgrad.capture.seeds import next_seed
from ortgrad.capture.symbolic import Call, Layout
from ortgrad.capture.translations.shapes import with_zero_gradient
from ortgrad.capture.translator import Translator, aten, decomposition, overloads, translation
from ortgrad.graph.checks import require
from ortgrad.ops.dropout import MIXING, SEED_WORDS
from ortgrad.ops.routing import scale_where, stop_gradient
from ortgrad.torch_internals import OpOverload

# A probability below this needs more than 16 random bits to be accurate to 0.1%.
_RARE = 2**-7
_as_eager = contextvars.ContextVar("as_eager", default=False)


def _drawn(func: OpOverload, op: Translator, *args: Any, **kwargs: Any) -> Value:
    """Call the PyTorch operator before each run. Only the layout of a tensor argument is used."""
    if "generator" in kwargs:
        kwargs["generator"] = op.generator(kwargs["generator"])
    arguments = [Layout.of(x).empty() if isinstance(x, torch.Tensor) else x for x in op.arguments]
    if not isinstance(op.arguments[0], torch.Tensor) or "_like" in func.name():
        settings = {"dtype": op.result.dtype, "device": op.result.device}
        return op.draw(Call.of(func, *arguments, **settings, **kwargs), op.result)
    return with_zero_gradient(op, op.draw(Call.of(func, *arguments, **kwargs), op.result), args[0])


# The overloads of randint_like with a tensor as the bound would need that tensor's data.
_LIKE = [func for func in overloads([aten.randint_like]) if "Tensor" not in func.name()]
for _func in overloads([
    aten.rand, aten.randn, aten.randint, aten.randperm, aten.rand_like, aten.randn_like,
    *_LIKE, aten.uniform, aten.normal_functional,
    aten.exponential, aten.cauchy, aten.log_normal, aten.geometric, aten.random, aten.bernoulli.p,
]):  # fmt: skip
    translation(_func)(functools.partial(_drawn, _func))


def standard_draw(op: Translator, func: OpOverload, generator: Any, dtype: Any = None) -> Value:
    """Random numbers in the result's shape, from `rand.generator` or `randn.generator`."""
    layout = dataclasses.replace(op.result, dtype=dtype or op.result.dtype)
    settings = {
        "dtype": layout.dtype,
        "device": layout.device,
        "generator": op.generator(generator),
    }
    return op.draw(Call.of(func, list(layout.shape), **settings), layout)


@translation(aten.bernoulli.default)
def bernoulli(op: Translator, p: Value, generator: Any) -> Value:
    p = require(op, p, op.And(op.GreaterOrEqual(p, 0), op.LessOrEqual(p, 1)))
    # Half precision has too few values below a small p.
    wide = torch.promote_types(op.result.dtype, torch.float32)
    hits = op.Less(*op.promote(standard_draw(op, aten.rand.generator, generator, wide), p))
    return with_zero_gradient(op, op.cast_like(hits, p), p)


@translation(
    aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor,
    aten.normal.float_float,
)  # fmt: skip
def normal(op: Translator, mean: Any, std: Any, *_: Any, generator: Any) -> Value:
    """The gradient is zero, because PyTorch does not reparameterize `torch.normal`."""
    mean, std, noise = op.promote(mean, std, standard_draw(op, aten.randn.generator, generator))
    y = noise * require(op, std, op.GreaterOrEqual(std, 0)) + mean
    return with_zero_gradient(op, with_zero_gradient(op, stop_gradient(op, y), mean), std)


@decomposition(aten.bernoulli_.float)
def bernoulli_in_place(x: torch.Tensor, p: float = 0.5, *, generator: Any = None) -> Any:
    """The in-place operator draws in memory order, and the functional one in index order."""
    order = Layout.of(x).order()
    if order == sorted(order):
        return NotImplemented
    x.permute(order).bernoulli_(p, generator=generator)
    return x


@decomposition(aten.native_dropout.default)
def native_dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return x, torch.ones_like(x, dtype=torch.bool)
    keep = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * keep * (0 if p == 1 else 1 / (1 - p)), keep


@decomposition(aten.native_dropout_backward.default)
def dropout_backward(dy: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    return dy * mask * scale


@decomposition(aten.dropout.default)
def inactive_dropout(x: torch.Tensor, p: float, train: bool) -> Any:
    return NotImplemented if train and p else x


@translation(aten.dropout.default)
def dropout(op: Translator, x: Value, p: float, train: bool) -> Value:
    return apply_dropout(op, op.promote(x)[0], p, op.result.shape, op.result.order())


def apply_dropout(
    op: Translator, x: Value, p: float, shape: tuple[Any, ...], order: list[int] | None = None
) -> Value:
    """Dropout on `x`. `shape` is its shape in PyTorch, and `order` its axes' order in memory."""
    if p == 1:
        return x * 0
    return scale_where(op, x, keep_mask(op, p, shape, order), scale=1 / (1 - p))


def keep_mask(
    op: Translator, p: float, shape: tuple[Any, ...], order: list[int] | None = None
) -> Value:
    """A mask of the elements that dropout keeps."""
    dtype = torch.int16 if _RARE <= p <= 1 - _RARE else torch.int32
    layout = Layout(shape, (), dtype, op.result.device)
    eager = p, order or list(range(len(shape))), op.result.dtype
    bits = op.draw(Call.of(mask_bits, list(shape), dtype, layout.device, *eager), layout)
    return op.Greater(bits, _threshold(p, dtype))


def _threshold(p: float, dtype: torch.dtype) -> int:
    """The largest random integer of this type at which an element is dropped."""
    span = 2 ** (8 * dtype.itemsize)
    return max(round(p * span), 1) - span // 2 - 1


def drawn_mask(call: Call, drawn: torch.Tensor) -> torch.Tensor:
    """The dropout mask that a graph derives from `drawn`, a result of `mask_bits` or `mask_key`."""
    shape, dtype, _, p, *_ = call.args
    if call.func is mask_key and len(drawn) > SEED_WORDS:
        drawn = drawn[SEED_WORDS:]
    elif call.func is mask_key:
        x = torch.arange(math.prod(shape), device=drawn.device)
        for word in drawn.tolist():
            x = (x ^ word) % 2**32
            for shift, factor in MIXING:
                x = (x ^ x >> shift) * factor % 2**32
        drawn = (x >> 32 - 8 * dtype.itemsize) + torch.iinfo(dtype).min
    return drawn.view(shape) > _threshold(p, dtype)


@contextlib.contextmanager
def eager_masks() -> Iterator[None]:
    """In this block, graphs get the dropout masks that eager would draw, at eager's speed."""
    token = _as_eager.set(True)
    try:
        # A checkpoint draws again in backward, which must therefore stay on this thread.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _as_eager.reset(token)


def draws_as_eager() -> bool:
    return _as_eager.get()


def mask_bits(
    shape: list[int],
    dtype: torch.dtype,
    device: torch.device,
    p: float,
    order: list[int],
    floats: torch.dtype,
) -> torch.Tensor:
    """A random integer for each element, which the graph compares with `_threshold`.

    Inside `eager_masks`, the integers encode eager's mask for the dtype `floats` and the memory
    order `order`.
    """
    if not _as_eager.get():
        return random_bits(shape, dtype, device)
    ones = torch.empty_permuted(shape, order, dtype=floats, device=device).fill_(1)
    limits = torch.iinfo(dtype)
    return torch.where(torch.dropout(ones, p, True) != 0, limits.max, limits.min).to(dtype)


def mask_key(
    shape: list[int], dtype: torch.dtype, device: torch.device, *eager: Any
) -> torch.Tensor:
    """The key for a RandomBits node, which replaces `mask_bits` by generating inside the graph."""
    if not _as_eager.get():
        return next_seed(device)
    explicit = mask_bits(shape, dtype, device, *eager).flatten().int()
    return torch.cat([explicit.new_zeros(SEED_WORDS), explicit])


def random_bits(shape: list[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Uniform integers, cut from 64-bit draws because the generator's cost is per draw."""
    count = math.prod(shape)
    words = torch.empty(-(-count * dtype.itemsize // 8), dtype=torch.int64, device=device)
    return words.random_(-(2**63), None).view(dtype)[:count].view(shape)
