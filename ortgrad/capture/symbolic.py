"""Data types, layouts and deferred PyTorch calls, whose sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from onnx_ir import DataType

from ortgrad.errors import UnsupportedError
from ortgrad.torch_internals import expression, pytree, size_hint

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
DTYPES = {
    torch.bool: DataType.BOOL,
    torch.uint8: DataType.UINT8,
    torch.int8: DataType.INT8,
    torch.int16: DataType.INT16,
    torch.int32: DataType.INT32,
    torch.int64: DataType.INT64,
    torch.float16: DataType.FLOAT16,
    torch.bfloat16: DataType.BFLOAT16,
    torch.float32: DataType.FLOAT,
    torch.float64: DataType.DOUBLE,
}
TORCH_DTYPES = {onnx_type: torch_type for torch_type, onnx_type in DTYPES.items()}


def onnx_dtype(dtype: torch.dtype) -> DataType:
    if dtype not in DTYPES:
        raise UnsupportedError(f"ONNX Runtime does not compute in {dtype}")
    return DTYPES[dtype]


@dataclass(frozen=True)
class Layout:
    """A tensor's metadata. A complex tensor is `paired`, and has the type of its real part."""

    shape: tuple[Any, ...]
    stride: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    paired: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise UnsupportedError("ONNX Runtime does not take sparse or nested tensors")
        if tensor.device.type not in ("cpu", "cuda"):
            raise UnsupportedError(f"ortgrad has no provider for the device {tensor.device}")
        paired = tensor.dtype in (torch.complex64, torch.complex128)
        dtype = tensor.dtype.to_real() if paired else tensor.dtype
        onnx_dtype(dtype)
        return cls(tuple(tensor.shape), tensor.stride(), dtype, tensor.device, paired)

    def order(self) -> list[int]:
        """The axes from outermost to innermost in memory."""
        natural = list(range(len(self.shape)))
        longer_than_one = [axis for axis in natural if size_hint(self.shape[axis]) > 1]
        by_stride = iter(sorted(longer_than_one, key=lambda axis: -size_hint(self.stride[axis])))
        return [next(by_stride) if axis in longer_than_one else axis for axis in natural]

    def empty(self) -> Call:
        """A call that allocates a tensor with this layout."""
        settings = {"dtype": self.dtype, "device": self.device}
        return Call.of(torch.empty_strided, list(self.shape), list(self.stride), **settings)


@dataclass(frozen=True)
class Operand:
    """A placeholder for one of a piece's operands, used for a random generator."""

    position: int


@dataclass(frozen=True)
class Call:
    """A deferred call, whose arguments may hold sympy expressions and nested calls."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Call:
        return cls(func, *pytree.tree_map_only(SYMBOLIC, expression, (args, kwargs)))

    def __call__(self, *first: Any) -> Any:
        args = (arg() if isinstance(arg, Call) else arg for arg in self.args)
        return self.func(*first, *args, **self.kwargs)

    def draw(self, operands: Sequence[Any]) -> Any:
        """Make the call, taking its generator from the operands of this run of the piece."""
        if (generator := self.kwargs.get("generator")) is None:
            return self()
        kwargs = self.kwargs | {"generator": operands[generator.position]}
        return Call(self.func, self.args, kwargs)()


def substitute(tree: Any, values: Mapping[sympy.Symbol, sympy.Basic]) -> Any:
    """The same structure, with a Python number for each expression."""

    def concrete(leaf: Any) -> Any:
        if isinstance(leaf, Call):
            return Call(leaf.func, *substitute((leaf.args, leaf.kwargs), values))
        if not isinstance(leaf, sympy.Basic):
            return leaf
        number = sympy.sympify(leaf.xreplace(values))
        if not isinstance(number, sympy.Expr):
            return bool(number)
        return int(number) if number.is_Integer else float(number)

    return pytree.tree_map(concrete, tree)


def free_symbols(tree: Any) -> set[sympy.Symbol]:
    symbols: set[sympy.Symbol] = set()
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, Call):
            symbols |= free_symbols((leaf.args, leaf.kwargs))
        elif isinstance(leaf, sympy.Basic):
            symbols |= leaf.free_symbols
    return symbols
