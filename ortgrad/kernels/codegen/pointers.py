"""Pointers in the kernel language, and the register type of each ONNX element type."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType

from ortgrad.kernels.codegen.language import (
    BITS,
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    PTR,
    SCALAR,
    Int,
    Lanes,
    Module,
    Type,
    Var,
)

# A half-precision value is kept in a register as the equal float32.
REGISTERS = {
    DataType.BOOL: BOOL, DataType.INT8: I8, DataType.INT16: I16, DataType.INT32: I32,
    DataType.INT64: I64, DataType.FLOAT16: F32, DataType.BFLOAT16: F32, DataType.FLOAT: F32,
    DataType.DOUBLE: F64,
}  # fmt: skip
_STORED = REGISTERS | {DataType.BOOL: I8, DataType.FLOAT16: F16, DataType.BFLOAT16: I16}


def converted(x: Var, dtype: DataType) -> Var:
    """Convert as Cast does, rounding to the nearest value with ties to even."""
    x = x.to(REGISTERS[dtype])
    if dtype == DataType.BFLOAT16:
        return x.k.round_to_bfloat16(x)
    return x.to(F16).to(F32) if dtype == DataType.FLOAT16 else x


class Pointer:
    """The address of an element. `p + n` is `n` elements further, and `p[n]` is that element."""

    def __init__(self, address: Var, element: DataType | str) -> None:
        self.k, self.address, self.element = address.k, address, element
        self.kind = element if isinstance(element, str) else _STORED[element]

    @classmethod
    def on_stack(cls, k: Module, kind: str, count: int) -> Pointer:
        return cls(k.allocate(kind, count), kind)

    def __add__(self, offset: Int) -> Pointer:
        if isinstance(offset, int) and not offset:
            return self
        offset = self.k.index(offset)
        text = f"getelementptr {self.kind}, {self.address.typed}, {offset.typed}"
        return Pointer(self.k.emit(Type(PTR, offset.lanes), text), self.element)

    def __getitem__(self, offset: Int) -> Var:
        return (self + offset).load()

    def __setitem__(self, offset: Int, value: Any) -> None:
        (self + offset).store(value)

    def of(self, element: DataType | str) -> Pointer:
        """Reinterpret the address as a pointer to another element type."""
        return Pointer(self.address, element)

    def load(self, lanes: Lanes = SCALAR) -> Var:
        """Load a scalar or a vector. A vector of addresses is gathered.

        Masked lanes access no memory and are set to zero.
        """
        k, address = self.k, self.address
        if lanes.mask is None and not address.lanes:
            kind = Type(self.kind, lanes.width)
            return self._unpacked(k.emit(kind, f"load {kind}, {address.typed}, {self._alignment}"))
        count = address.lanes or lanes.width or 1
        mask = k.constant(True, BOOL, count) if lanes.mask is None else lanes.mask.splat(count)
        kind = Type(self.kind, count)
        name = f"gather.{kind.suffix}.v{count}p0" if address.lanes else f"load.{kind.suffix}.p0"
        zeros = k.constant(0, self.kind, count)
        x = k.intrinsic(f"masked.{name}", kind, address, self._bytes, mask, zeros)
        return self._unpacked(x if address.lanes or lanes.width else x.lane(0))

    def store(self, value: Any, lanes: Lanes = SCALAR) -> None:
        k = self.k
        if not isinstance(value, Var):
            value = k.constant(value, REGISTERS.get(self.element, self.kind))  # type: ignore[arg-type]
        value = self._packed(value).splat(lanes.width)
        if lanes.mask is None:
            k.line(f"store {value.typed}, {self.address.typed}, {self._alignment}")
        else:
            operands = value, self.address, self._bytes, lanes.mask.splat(lanes.width)
            k.intrinsic(f"masked.store.{value.type.suffix}.p0", None, *operands)

    def prefetch(self, level: int = 1) -> None:
        """Prefetch this address's line into the given cache level. Any address is safe."""
        settings = (self.k.constant(number, I32) for number in (0, 4 - level, 1))
        self.k.intrinsic("prefetch.p0", None, self.address, *settings)

    @property
    def _bytes(self) -> Var:
        return self.k.constant(BITS[self.kind] // 8, I32)

    @property
    def _alignment(self) -> str:
        return f"align {BITS[self.kind] // 8}"

    def _unpacked(self, x: Var) -> Var:
        if self.element == DataType.BFLOAT16:
            return (x.to(I32) << 16).bits_as(F32)
        return x if isinstance(self.element, str) else x.to(REGISTERS[self.element])

    def _packed(self, x: Var) -> Var:
        if self.element == DataType.BFLOAT16:
            return (x.bits_as(I32) >> 16).to(I16)
        return x.to(self.kind)
