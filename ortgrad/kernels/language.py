"""The kernel language: Python arithmetic on vectors, written out as LLVM's text.

A kernel is a Python function that runs once. Arithmetic on a `Var` emits an instruction, and
`for i in k.loop(n)` emits a loop around its body. Plain ints stay ints, so static sizes fold away.
Floats follow IEEE: nothing is reordered or contracted unless `fma` asks for it.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

F16, F32, F64 = "half", "float", "double"
BOOL, I8, I16, I32, I64, PTR = "i1", "i8", "i16", "i32", "i64", "ptr"
BITS = {BOOL: 1, I8: 8, I16: 16, I32: 32, I64: 64, F16: 16, F32: 32, F64: 64, PTR: 64}
FLOATS = (F16, F32, F64)
SYMBOL = "ortgrad_"  # The start of each function's name, so that none clashes with the process's.


class Type(NamedTuple):
    kind: str
    lanes: int = 0  # 0 for a scalar.

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.kind}>" if self.lanes else self.kind

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells it."""
        element = f"f{BITS[self.kind]}" if self.kind in FLOATS else self.kind
        return f"v{self.lanes}{element}" if self.lanes else element


def _arithmetic(integer: str, real: str = "", *, swap: bool = False, unit: Any = None) -> Any:
    def method(self: Var, other: Any) -> Any:
        floating = self.kind in FLOATS
        if not floating and isinstance(other, int) and other == unit:
            return self
        a, b = self.k.alike(*((other, self) if swap else (self, other)))
        return self.k.binary(real if floating else integer, a, b)

    return method


def _comparison(integer: str, real: str) -> Any:
    def method(self: Var, other: Any) -> Var:
        a, b = self.k.alike(self, other)
        return self.k.binary(f"fcmp {real}" if a.kind in FLOATS else f"icmp {integer}", a, b, BOOL)

    return method


class Var:
    """A scalar or a vector. Where the two meet, the scalar fills every lane."""

    def __init__(self, k: Module, name: str, type: Type, owner: _Function | None) -> None:
        self.k, self.type, self.kind, self.lanes = k, type, type.kind, type.lanes
        self._name, self._owner = name, owner

    @property
    def text(self) -> str:
        current = self.k.current
        return self._name if self._owner in (None, current) else current.capture(self)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.text}"

    __add__ = __radd__ = _arithmetic("add", "fadd", unit=0)
    __mul__ = __rmul__ = _arithmetic("mul", "fmul", unit=1)
    __sub__, __rsub__ = _arithmetic("sub", "fsub", unit=0), _arithmetic("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    # These are for sizes and bits, which have no sign.
    __floordiv__, __rfloordiv__ = _arithmetic("udiv", unit=1), _arithmetic("udiv", swap=True)
    __mod__, __rmod__ = _arithmetic("urem"), _arithmetic("urem", swap=True)
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __rrshift__ = _arithmetic("lshr", swap=True)
    __and__ = __rand__ = _arithmetic("and")
    __or__ = __ror__ = _arithmetic("or")
    __xor__ = _arithmetic("xor")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    equals, differs = _comparison("eq", "oeq"), _comparison("ne", "une")

    def __neg__(self) -> Var:
        return self.k.negate(self) if self.kind in FLOATS else 0 - self

    def __invert__(self) -> Var:
        return self ^ -1

    def __abs__(self) -> Var:
        return self.apply("fabs") if self.kind in FLOATS else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet: use `where` or `k.when`")

    def apply(self, intrinsic: str, *others: Any) -> Var:
        """One of LLVM's element-wise functions, such as "sqrt"."""
        return self.k.apply(intrinsic, *self.k.alike(self, *others))

    def to(self, kind: str) -> Var:
        """The same number in another type."""
        if kind == self.kind:
            return self
        if kind == BOOL:
            return self.differs(0)
        grows = BITS[kind] > BITS[self.kind]
        if self.kind in FLOATS:
            how = "fptosi" if kind not in FLOATS else "fpext" if grows else "fptrunc"
        elif kind in FLOATS:
            how = "uitofp" if self.kind == BOOL else "sitofp"
        else:
            how = "zext" if self.kind == BOOL else "sext" if grows else "trunc"
        return self.k.convert(how, self, kind)

    def bits_as(self, kind: str) -> Var:
        pointers = {(PTR, I64): "ptrtoint", (I64, PTR): "inttoptr"}
        return self.k.convert(pointers.get((self.kind, kind), "bitcast"), self, kind)

    def spread(self, lanes: int) -> Var:
        """A scalar in every lane."""
        if self.lanes or not lanes:
            return self
        wide = Type(self.kind, lanes)
        first = self.k.emit(wide, f"insertelement {wide} poison, {self.typed}, i32 0")
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Var, picks: Sequence[int]) -> Var:
        """The lanes at `picks`, counted through this vector and then the other."""
        order = self.k.vector(picks, I32)
        text = f"shufflevector {self.typed}, {other.typed}, {order.typed}"
        return self.k.emit(Type(self.kind, len(picks)), text)

    def across(self, combine: Callable[[Var, Var], Var]) -> Var:
        """All its lanes in one scalar."""
        x = self
        while half := x.lanes // 2:
            x = combine(x.shuffle(x, range(half)), x.shuffle(x, range(half, 2 * half)))
        return x.lane(0)

    def lane(self, position: int) -> Var:
        return self.k.emit(Type(self.kind), f"extractelement {self.typed}, i32 {position}")

    def any(self) -> Var:
        if not self.lanes:
            return self
        return self.k.intrinsic(f"vector.reduce.or.{self.type.suffix}", Type(BOOL), self)


Int = Var | int


def where(condition: Var | bool, a: Any, b: Any) -> Any:
    """Two plain numbers give an index."""
    if isinstance(condition, bool):
        return a if condition else b
    k = condition.k
    a, b = k.alike(a if isinstance(a, Var) or isinstance(b, Var) else k.constant(a, I64), b)
    return k.select(condition, a.spread(condition.lanes), b.spread(condition.lanes))


def fma(a: Any, b: Any, c: Any) -> Var:
    """`a * b + c`, rounded once."""
    first, *rest = next(x for x in (a, b, c) if isinstance(x, Var)).k.alike(a, b, c)
    return first.apply("fma", *rest)


def least(a: Any, b: Any) -> Any:
    return where(a < b, a, b)


def most(a: Any, b: Any) -> Any:
    return where(a > b, a, b)


def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


def round_up(a: Any, step: Any) -> Any:
    return ceil_div(a, step) * step


class Lanes(NamedTuple):
    """How many elements a load or a store covers, and which of them are real."""

    width: int = 0
    mask: Var | None = None

    def within(self, condition: Var | None) -> Lanes:
        if condition is None:
            return self
        return Lanes(self.width, condition if self.mask is None else self.mask & condition)

    def holding(self, condition: Var) -> Var:
        """Which of the real lanes meet the condition."""
        return condition.spread(self.width) if self.mask is None else self.mask & condition


SCALAR = Lanes()


class Cell:
    """A variable that a loop or a branch may assign."""

    def __init__(self, start: Var) -> None:
        self._k, self._type = start.k, start.type
        self._address = start.k.allocate(str(start.type), 1)
        self.value = start

    @property
    def value(self) -> Var:
        return self._k.emit(self._type, f"load {self._type}, {self._address.typed}")

    @value.setter
    def value(self, new: Any) -> None:
        new = new if isinstance(new, Var) else self._k.constant(new, *self._type)
        self._k.line(f"store {new.spread(self._type.lanes).typed}, {self._address.typed}")


class _Function:
    def __init__(self, k: Module, header: str) -> None:
        self.k, self.header = k, header
        self.entry: list[str] = []
        self.prologue: list[str] = []
        self.lines = self.body = list[str]()
        self.captured: dict[Var, str] = {}

    def capture(self, outer: Var) -> str:
        """A task reads its caller's scalars from a table."""
        if outer not in self.captured:
            slot, name = self.k.name(), self.k.name()
            self.entry.append(f"{slot} = getelementptr i64, ptr %table, i64 {len(self.captured)}")
            self.entry.append(f"{name} = load {outer.type}, ptr {slot}")
            self.captured[outer] = name
        return self.captured[outer]

    def __str__(self) -> str:
        lines = "\n".join([*self.entry, *self.prologue, *self.body])
        return f"define {self.header} #0 {{\n{lines}\n}}"


class Module:
    """Functions that are compiled together. `str` gives their source."""

    current: _Function
    # Whether float32 has quick instructions for "exp2" and "quotient", each within 2 last places.
    has_special_functions = False

    def __init__(self) -> None:
        self._parts: list[object] = []
        self._declared: dict[str, str] = {}
        self._numbers = itertools.count()

    def __str__(self) -> str:
        attributes = 'attributes #0 = { nounwind "no-builtins" "min-legal-vector-width"="512" }'
        return "\n".join([*map(str, self._parts), *self._declared.values(), attributes])

    def name(self) -> str:
        return f"%v{next(self._numbers)}"

    def line(self, text: str) -> None:
        self.current.lines.append(text)

    def emit(self, type: Type, text: str) -> Var:
        name = self.name()
        self.line(f"{name} = {text}")
        return Var(self, name, type, self.current)

    def constant(self, number: Any, kind: str, lanes: int = 0) -> Var:
        text = _literal(number, kind)
        return Var(self, f"splat ({kind} {text})" if lanes else text, Type(kind, lanes), None)

    def binary(self, instruction: str, a: Var, b: Var, result: str | None = None) -> Var:
        return self.emit(Type(result or a.kind, a.lanes), f"{instruction} {a.typed}, {b.text}")

    def negate(self, x: Var) -> Var:
        return self.emit(x.type, f"fneg {x.typed}")

    def select(self, condition: Var, a: Var, b: Var) -> Var:
        return self.emit(a.type, f"select {condition.typed}, {a.typed}, {b.typed}")

    def convert(self, instruction: str, x: Var, kind: str) -> Var:
        result = Type(kind, x.lanes)
        return self.emit(result, f"{instruction} {x.typed} to {result}")

    def apply(self, intrinsic: str, *operands: Var) -> Var:
        result = operands[0].type
        return self.intrinsic(f"{intrinsic}.{result.suffix}", result, *operands)

    def round_to_bfloat16(self, x: Var) -> Var:
        """The nearest bfloat16 to a float32, as a float32."""
        bits = x.bits_as(I32)
        rounded = (bits + (0x7FFF + (bits >> 16 & 1))) & 0xFFFF0000
        return where(x.equals(x), rounded.bits_as(F32), float("nan"))

    def vector(self, numbers: Sequence[Any], kind: str) -> Var:
        text = ", ".join(f"{kind} {_literal(number, kind)}" for number in numbers)
        return Var(self, f"<{text}>", Type(kind, len(numbers)), None)

    def symbol(self, name: str) -> Var:
        """The address of one of the module's functions."""
        return Var(self, f"@{SYMBOL}{name}", Type(PTR), None)

    def variable(self, name: str) -> Var:
        """The address of a pointer that all the module's functions share."""
        self._parts.append(f"@{SYMBOL}{name} = internal global ptr null")
        return self.symbol(name)

    def string(self, text: str) -> Var:
        data = "".join(f"\\{byte:02X}" for byte in (*text.encode(), 0))
        name = f"text{next(self._numbers)}"
        self._parts.append(f'@{SYMBOL}{name} = private constant [{len(data) // 3} x i8] c"{data}"')
        return self.symbol(name)

    def array(self, numbers: Sequence[Any], kind: str) -> Var:
        data = ", ".join(f"{kind} {_literal(number, kind)}" for number in numbers)
        name = f"array{next(self._numbers)}"
        self._parts.append(f"@{SYMBOL}{name} = private constant [{len(numbers)} x {kind}] [{data}]")
        return self.symbol(name)

    def index(self, number: Int) -> Var:
        return number if isinstance(number, Var) else self.constant(number, I64)

    def alike(self, *operands: Any) -> list[Var]:
        """Numbers and scalars, in the type of the vectors among them."""
        given = [x for x in operands if isinstance(x, Var)]
        kind, lanes = given[0].kind, max(x.lanes for x in given)
        return [
            x.spread(lanes) if isinstance(x, Var) else self.constant(x, kind, lanes)
            for x in operands
        ]

    def intrinsic(self, name: str, result: Type | None, *arguments: Var) -> Any:
        types = ", ".join(str(x.type) for x in arguments)
        self._declared[name] = f"declare {result or 'void'} @llvm.{name}({types})"
        return self.call(Var(self, f"@llvm.{name}", Type(PTR), None), result, *arguments)

    def call(self, function: Var, result: Type | None, *arguments: Int) -> Any:
        given = ", ".join(self.index(x).typed for x in arguments)
        text = f"call {result or 'void'} {function.text}({given})"
        return self.emit(result, text) if result else self.line(text)

    def allocate(self, type: str, count: int) -> Var:
        """Room on the stack."""
        name = self.name()
        self.current.entry.append(f"{name} = alloca {type}, i64 {count}, align 64")
        return Var(self, name, Type(PTR), self.current)

    @contextlib.contextmanager
    def function(self, name: str, result: str, **parameters: str) -> Iterator[list[Var]]:
        """Unless its result is "void", the body ends with `finish`."""
        formal = ", ".join(f"{kind} %{key}" for key, kind in parameters.items())
        outer = getattr(self, "current", None)
        self.current = inner = _Function(self, f"{result} @{SYMBOL}{name}({formal})")
        yield [Var(self, f"%{key}", Type(kind), inner) for key, kind in parameters.items()]
        self.line("ret void" if result == "void" else "unreachable")
        self._parts.append(inner)
        self.current = outer or inner

    def finish(self, result: Var) -> None:
        self.line(f"ret {result.typed}\n{self.name()[1:]}:")

    @contextlib.contextmanager
    def when(self, condition: Var | bool) -> Iterator[None]:
        test = condition if isinstance(condition, Var) else self.constant(condition, BOOL)
        body, after = self.name(), self.name()
        self.line(f"br {test.typed}, label {body}, label {after}\n{body[1:]}:")
        yield
        self.line(f"br label {after}\n{after[1:]}:")

    def loop(self, stop: Int, *, start: Int = 0, step: Int = 1) -> Iterator[Any]:
        static = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
        if static and start + step >= stop:
            yield from [start] * bool(start < stop)
            return
        counter = Cell(self.index(start))
        head, body, after = self.name(), self.name(), self.name()
        self.line(f"br label {head}\n{head[1:]}:")
        i = counter.value
        self.line(f"br {(i < stop).typed}, label {body}, label {after}\n{body[1:]}:")
        yield i
        counter.value = self.emit(i.type, f"add nsw {i.typed}, {self.index(step).text}")
        self.line(f"br label {head}\n{after[1:]}:")

    def repeat(self, condition: Callable[[], Var]) -> Iterator[None]:
        """Run the body for as long as the condition holds."""
        head = self.name()
        self.line(f"br label {head}\n{head[1:]}:")
        with self.when(condition()):
            yield
            self.line(f"br label {head}\n{self.name()[1:]}:")

    def vectors(self, length: Int, lanes: int, like: Any = None) -> Iterator[tuple[Any, Lanes]]:
        """Cover `length` elements. The body runs for whole vectors, then for a last, short one.

        If `like` is an int that is whole vectors, `length` is taken to be so too.
        """
        rest = 0 if isinstance(like, int) and like % lanes == 0 else length % lanes
        whole = length - rest
        for i in self.loop(whole, step=lanes):
            yield i, Lanes(lanes)
        if isinstance(rest, Var) or rest:
            with self.when(rest > 0):
                yield whole, self.first(rest, lanes)

    def first(self, count: Int, lanes: int) -> Lanes:
        """The first `count` lanes."""
        if isinstance(count, int):
            mask = self.vector([i < count for i in range(lanes)], BOOL)
            return Lanes(lanes, mask if count < lanes else None)
        return Lanes(lanes, self.vector(range(lanes), I32) < most(least(count, lanes), 0).to(I32))


def _literal(number: Any, kind: str) -> str:
    if kind == PTR:
        return "null"
    if kind in FLOATS:
        with np.errstate(over="ignore"):
            exact = float(number if kind == F64 else np.float32(number))
        return f"0x{struct.pack('>d', exact).hex()}"
    half = 1 << BITS[kind] - 1
    return str((int(number) + half) % (2 * half) - half)
