"""Creating and splitting complex tensors, and operators that treat both parts alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Container
from typing import Any

import torch
from onnx_ir import Value
from torch import Tensor

from ortgrad.capture.complexes import complex_decomposition, is_complex, pair_translation
from ortgrad.capture.translations import views
from ortgrad.capture.translator import Translator, aten, decomposition, overloads
from ortgrad.errors import UnsupportedError
from ortgrad.ops.complex_pairs import conjugate, pair, unpair
from ortgrad.ops.routing import depends_on, with_slopes
from ortgrad.torch_internals import OpOverload, pytree, schema

pair_translation(aten.view_as_real.default, aten.view_as_complex.default)(lambda op, z: z)
pair_translation(aten.real.default)(lambda op, z: unpair(op, z)[0])
pair_translation(aten.imag.default)(lambda op, z: unpair(op, z)[1])
pair_translation(aten._conj.default)(conjugate)
decomposition(aten.real.default)(lambda x: x)  # This one is for a real input.
complex_decomposition(aten.as_strided.default)(views.from_vector)


@pair_translation(aten.complex.default)
def complex_(op: Translator, real: Value, imaginary: Value) -> Value:
    """As in eager, a loss on only one part gives the other part a gradient of zeros, not None."""
    shape = op.dims_of(op.result)[:-1]
    a, b = (x if x.shape == shape else op.Expand(x, op.result_sizes) for x in (real, imaginary))
    real = op.reshape(depends_on(op, a, b), op.result_sizes)
    imaginary = op.reshape(depends_on(op, b, a), op.result_sizes)
    return pair(op, real, imaginary)


@pair_translation(aten.polar.default)
def polar(op: Translator, radius: Value, angle: Value) -> Value:
    """PyTorch's derivative for the radius is `sgn(result)`, which a negative radius negates."""
    cos, sin, sign = op.Cos(angle), op.Sin(angle), op.Sign(radius)
    real, imaginary = radius * cos, radius * sin
    # The slopes read the result, so a second derivative needs slopes on that too.
    for _ in range(2):
        real, imaginary = (
            with_slopes(op, real, radius, sign * cos, angle, -imaginary),
            with_slopes(op, imaginary, radius, sign * sin, angle, real),
        )
    return pair(op, *(op.reshape(part, op.result_sizes) for part in (real, imaginary)))


def real_type(dtype: torch.dtype | None) -> Any:
    return dtype and dtype.to_real()


def _part(x: Any, imaginary: bool) -> Any:
    if is_complex(x):
        return x.imag if imaginary else x.real
    if not imaginary or x is None:
        return x
    return torch.zeros_like(x) if isinstance(x, Tensor) else 0


def _on_each_part(func: OpOverload, data: Container[str], *args: Any, **kwargs: Any) -> Any:
    """Call `func` on the real parts, then on the imaginary parts, and combine the results.

    `data` names the arguments in which the operator is linear.
    """
    names = (argument.name for argument in schema(func).arguments)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    if dtype := arguments.get("dtype"):
        if not dtype.is_complex:
            return NotImplemented
        arguments["dtype"] = dtype.to_real()
    if any(map(is_complex, pytree.tree_leaves([x for n, x in arguments.items() if n not in data]))):
        return NotImplemented
    results = []
    for imaginary in (False, True):
        take = functools.partial(_part, imaginary=imaginary)
        values = [pytree.tree_map(take, x) if n in data else x for n, x in arguments.items()]
        named = dict(list(zip(arguments, values, strict=True))[len(args) :])
        results.append(func(*values[: len(args)], **named))
    return pytree.tree_map(torch.complex, *results)


_LINEAR = {
    ("self",): (
        aten._unsafe_view.default, aten.clone.default, aten.cumsum.default, aten.diag_embed.default,
        aten.flip.default, aten.gather.default, aten.index.Tensor, aten._unsafe_index.Tensor,
        aten.index_select.default, aten.lift_fresh_copy.default, aten.mean.default, aten.mean.dim,
        aten.neg.default, aten.pixel_shuffle.default, aten.pixel_unshuffle.default,
        aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default,
        aten.repeat.default, aten.replication_pad1d.default, aten.replication_pad2d.default,
        aten.replication_pad3d.default, aten.roll.default, aten.rot90.default, aten.sum.default,
        aten.sum.dim_IntList, aten.take.default, aten.trace.default, aten.tril.default,
        aten.triu.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default,
        aten.zero.default, aten.im2col.default, aten.col2im.default, aten.diagonal_copy.default,
    ),
    ("tensors",): (aten.block_diag.default, aten.cat.default, aten.stack.default),
    ("grad_in",): (aten.unfold_backward.default,),
    ("self", "other"): (aten.where.self,),
    ("self", "value"): (
        aten.constant_pad_nd.default, aten.fill.Scalar, aten.fill.Tensor, aten.masked_fill.Scalar,
        aten.masked_fill.Tensor, aten.index_fill.int_Scalar, aten.index_fill.int_Tensor,
        aten.scatter.value,
    ),
    ("self", "values"): (aten.index_put.default,),
    ("self", "src"): (
        aten.diagonal_scatter.default, aten.scatter.src, aten.scatter_add.default,
        aten.select_scatter.default, aten.slice_scatter.default,
    ),
    ("self", "source"): (
        aten.index_add.default, aten.index_copy.default, aten.masked_scatter.default,
    ),
}  # fmt: skip
for _data, _operators in _LINEAR.items():
    for _func in overloads(_operators):
        complex_decomposition(_func)(functools.partial(_on_each_part, _func, _data))


@complex_decomposition(aten._to_copy.default)
def convert(x: Tensor, dtype: torch.dtype | None = None, **settings: Any) -> Any:
    if dtype == torch.bool:
        return aten._to_copy(x != 0, **settings)
    if dtype is not None and not dtype.is_complex:
        return aten._to_copy(x.real, dtype=dtype, **settings)
    return _on_each_part(aten._to_copy.default, ("self",), x, dtype=dtype, **settings)


@complex_decomposition(aten.copy.default)
def copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if x.is_complex():
        return _on_each_part(aten.copy.default, ("self", "src"), x, source)
    return aten.copy(x, source != 0 if x.dtype == torch.bool else source.real)


def _create(func: OpOverload, filled: bool, *args: Any, **kwargs: Any) -> Any:
    """Create a complex tensor from two real ones. If `filled`, the last argument is the fill."""
    like = args[0] if isinstance(args[0], Tensor) else None
    dtype = kwargs.get("dtype") or (like.dtype if like is not None else None)
    settings = kwargs | {"dtype": real_type(dtype)}
    real = func(*(_part(x, False) for x in args), **settings)
    if dtype is not None and not dtype.is_complex:
        if filled and is_complex(args[-1]):
            raise UnsupportedError("it fills a real tensor with a complex number")
        return real
    if dtype is None and func is aten.scalar_tensor.default:
        return NotImplemented
    return torch.complex(real, torch.full_like(real, _part(args[-1], True) if filled else 0))


for _func in overloads([
    aten.empty, aten.empty_like, aten.empty_permuted, aten.empty_strided, aten.eye, aten.new_empty,
    aten.new_empty_strided, aten.new_ones, aten.new_zeros, aten.ones, aten.ones_like, aten.zeros,
    aten.zeros_like,
]):  # fmt: skip
    complex_decomposition(_func)(functools.partial(_create, _func, False))
for _func in overloads([aten.full, aten.full_like, aten.new_full, aten.scalar_tensor]):
    complex_decomposition(_func)(functools.partial(_create, _func, True))


def _normal(empty: Any, *args: Any, **settings: Any) -> Any:
    """Draw both parts in one call, which gives the same numbers as eager."""
    z = empty(*args, **settings)
    if not z.is_complex():
        return NotImplemented
    torch.view_as_real(z).normal_(0, math.sqrt(0.5))
    return z


complex_decomposition(aten.randn.default)(functools.partial(_normal, aten.empty.memory_format))
complex_decomposition(aten.randn_like.default)(functools.partial(_normal, aten.empty_like.default))
