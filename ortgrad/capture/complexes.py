"""The operators that take complex tensors, and the conversions at a graph's inputs and outputs.

A complex tensor's value in the graph is its `view_as_real`, with any lazy conjugation applied. A
complex call of an operator that is not registered here never reaches a translation for reals.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from onnx_ir import Shape, Value
from torch import Tensor

from ortgrad.capture.symbolic import Layout
from ortgrad.capture.translator import (
    TRANSLATIONS,
    F,
    Translator,
    overloads,
    registrar,
    translation,
)
from ortgrad.graph.functions import as_tuple
from ortgrad.ops.complex_pairs import pair, unpair
from ortgrad.torch_internals import OpOverload, OpOverloadPacket, pytree

DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}
_ON_PAIRS: set[OpOverload] = set()


def complex_decomposition(*operators: OpOverload | OpOverloadPacket) -> Callable[[F], F]:
    """As `decomposition`, for the calls that have a complex tensor, number or `dtype`."""
    return registrar(DECOMPOSITIONS, operators)


def pair_translation(*operators: OpOverload | OpOverloadPacket) -> Callable[[F], F]:
    """As `translation`, for a function that takes and returns complex tensors as pairs."""
    _ON_PAIRS.update(overloads(operators))
    return translation(*operators)


def is_complex(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.is_complex()
    return x.is_complex if isinstance(x, torch.dtype) else isinstance(x, complex)


def any_complex(arguments: Any) -> bool:
    return any(map(is_complex, pytree.tree_leaves(arguments)))


def translates(func: OpOverload) -> bool:
    """Whether the operator's translation is valid for complex tensors."""
    return func.is_view or func in _ON_PAIRS


def translation_of(func: OpOverload, results: list[Layout]) -> Callable[..., Any]:
    """The translation to use. A view of a complex tensor is taken of each part."""
    if func in _ON_PAIRS or not (results and results[0].paired):
        return TRANSLATIONS[func]
    return functools.partial(_view_of_each_part, TRANSLATIONS[func])


def _view_of_each_part(
    view: Callable[..., Any], op: Translator, z: Value, *args: Any, **kwargs: Any
) -> list[Value]:
    op.results = [dataclasses.replace(layout, paired=False) for layout in op.results]
    views = [as_tuple(view(op, part, *args, **kwargs)) for part in unpair(op, z)]
    for layout, *parts in zip(op.results, *views, strict=True):
        for part in parts:
            part.shape = Shape(op.dims_of(layout))
    return [pair(op, *parts) for parts in zip(*views, strict=True)]


def as_pairs(x: Tensor) -> Tensor:
    """The tensor as a graph takes it: a complex one becomes pairs of reals."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def from_pairs(pairs: Tensor, like: Tensor) -> Tensor:
    return torch.view_as_complex(pairs) if like.is_complex() else pairs
