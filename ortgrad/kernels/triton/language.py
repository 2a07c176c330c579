"""The kernel language, written out in Triton. A `Var` is then a scalar or a block."""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx_ir import DataType

from ortgrad.kernels.codegen.language import (
    BITS,
    BOOL,
    F16,
    F32,
    F64,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    Int,
    Module,
    Type,
    Var,
    where,
)

TYPES = {
    BOOL: "tl.int1", I8: "tl.int8", I16: "tl.int16", I32: "tl.int32", I64: "tl.int64",
    F16: "tl.float16", F32: "tl.float32", F64: "tl.float64",
}  # fmt: skip
# How a signature spells each type in memory.
ELEMENTS = {
    DataType.BOOL: "i8", DataType.INT8: "i8", DataType.INT16: "i16", DataType.INT32: "i32",
    DataType.INT64: "i64", DataType.FLOAT16: "fp16", DataType.BFLOAT16: "bf16",
    DataType.FLOAT: "fp32", DataType.DOUBLE: "fp64",
}  # fmt: skip
_OPERATORS = {
    "add": "+", "fadd": "+", "sub": "-", "fsub": "-", "mul": "*", "fmul": "*", "fdiv": "/",
    "udiv": "//", "urem": "%", "shl": "<<", "and": "&", "or": "|", "xor": "^",
    "icmp slt": "<", "icmp sle": "<=", "icmp sgt": ">", "icmp sge": ">=", "icmp eq": "==",
    "icmp ne": "!=", "fcmp olt": "<", "fcmp ole": "<=", "fcmp ogt": ">", "fcmp oge": ">=",
    "fcmp oeq": "==", "fcmp une": "!=",
}  # fmt: skip
_FUNCTIONS = {"fabs": "abs", "quotient": "fdiv"}  # The others have LLVM's names.
_INTEGERS = {F32: I32, F64: I64}


class TritonModule(Module):
    """The body of one function. Equal expressions in one scope are computed once."""

    has_special_functions = True

    def __init__(self) -> None:
        super().__init__()
        self.current = None  # type: ignore[assignment]
        self.lines: list[str] = []
        self._known = ChainMap[str, Var]()

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def line(self, text: str) -> None:
        self.lines.append("    " * len(self._known.maps) + text)

    def emit(self, type: Type, text: str) -> Var:
        if text not in self._known:
            self._known[text] = self.assignable(type.kind, text)
        return self._known[text]

    def assignable(self, kind: str, text: str) -> Var:
        """A new variable, which a loop may change with `assign`."""
        name = self.name()
        self.line(f"{name} = {text}")
        return self.named(name, kind)

    def assign(self, targets: list[Var], values: list[Var]) -> None:
        """Assign in parallel. Nothing later in this scope may read the targets."""
        self.line(" = ".join(", ".join(x.text for x in side) for side in (targets, values)))

    def named(self, name: str, kind: str) -> Var:
        return Var(self, name, Type(kind), None)

    def function_of(self, name: str, kind: str, *arguments: Any) -> Var:
        """Call a function of `triton.language`."""
        given = ", ".join(x.text if isinstance(x, Var) else str(x) for x in arguments)
        return self.emit(Type(kind), f"tl.{name}({given})")

    def constant(self, number: Any, kind: str, lanes: int = 0) -> Var:
        if kind not in FLOATS:
            half = 1 << BITS[kind] - 1
            whole = int(number) & 1 if kind == BOOL else (int(number) + half) % (2 * half) - half
            return self.function_of("full", kind, [], whole, TYPES[kind])
        with np.errstate(over="ignore"):
            exact = np.float64(number) if kind == F64 else np.float32(number)
        if math.isfinite(exact) and (exact or not np.signbit(exact)):
            return self.function_of("full", kind, [], float(exact), TYPES[kind])
        # No literal spells infinities and NaN, and `full` drops the sign of a zero.
        return self.constant(exact.view(f"i{exact.itemsize}"), _INTEGERS[kind]).bits_as(kind)

    def binary(self, instruction: str, a: Var, b: Var, result: str | None = None) -> Var:
        if instruction == "lshr":
            unsigned = f"tl.uint{BITS[a.kind]}"
            text = f"({a.text}.to({unsigned}) >> {b.text}.to({unsigned})).to({TYPES[a.kind]})"
            return self.emit(a.type, text)
        if instruction == "fdiv" and a.kind == F32:  # Triton's `/` is an approximation.
            return self.function_of("div_rn", F32, a, b)
        return self.emit(Type(result or a.kind), f"{a.text} {_OPERATORS[instruction]} {b.text}")

    def negate(self, x: Var) -> Var:
        return x * -1.0  # Triton's `-x` is `0 - x`, which never gives -0.

    def select(self, condition: Var, a: Var, b: Var) -> Var:
        return self.function_of("where", a.kind, condition, a, b)

    def convert(self, instruction: str, x: Var, kind: str) -> Var:
        how = ", bitcast=True" * (instruction == "bitcast")
        return self.emit(Type(kind), f"{x.text}.to({TYPES[kind]}{how})")

    def apply(self, intrinsic: str, *operands: Var) -> Var:
        x = operands[0]
        if intrinsic == "copysign":
            size, sign = (y.bits_as(_INTEGERS[x.kind]) for y in (abs(x), operands[1]))
            return (size | sign & 1 << BITS[x.kind] - 1).bits_as(x.kind)
        if intrinsic == "roundeven":
            whole = 1 / float(np.finfo(f"f{BITS[x.kind] // 8}").eps)  # Larger floats are integers.
            return where(abs(x) < whole, (abs(x) + whole - whole).apply("copysign", x), x)
        exact = "_rn" * (intrinsic == "sqrt" and x.kind == F32)
        return self.function_of(_FUNCTIONS.get(intrinsic, intrinsic) + exact, x.kind, *operands)

    def round_to_bfloat16(self, x: Var) -> Var:
        return self.emit(x.type, f"{x.text}.to(tl.bfloat16).to(tl.float32)")

    def broadcast(self, x: Var, like: Var) -> Var:
        return self.emit(x.type, f"tl.broadcast({x.text}, {like.text})[0]")

    @contextlib.contextmanager
    def when(self, condition: Var | bool) -> Iterator[None]:
        """Write an `if` block. The condition must be a scalar."""
        if condition is True:
            yield
            return
        assert isinstance(condition, Var)
        with self._scope(f"if {condition.text}:"):
            yield

    def loop(self, stop: Int, *, start: Int = 0, step: Int = 1) -> Iterator[Any]:
        bounds = (x.text if isinstance(x, Var) else str(x) for x in (start, stop, step))
        counter, kind = self.name(), stop.kind if isinstance(stop, Var) else I32
        with self._scope(f"for {counter} in range({', '.join(bounds)}):"):
            yield self.function_of("cast", kind, counter, TYPES[kind])

    @contextlib.contextmanager
    def _scope(self, header: str) -> Iterator[None]:
        self.line(header)
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
