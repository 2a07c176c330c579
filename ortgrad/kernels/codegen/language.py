"""The kernel language: Python arithmetic on vectors that emits LLVM IR as text.

A kernel is a Python function that runs once, at compile time. Arithmetic on a `Var` emits an
instruction, and `for i in k.loop(n)` emits a loop around its body. Plain ints stay ints, so static
sizes fold away. Floats follow IEEE: nothing is reordered or contracted unless `fma` asks for it.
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
SYMBOL = "ortgrad_"  # Prefixes each function's name, to avoid clashes with the process's symbols.


class Type(NamedTuple):
    kind: str  # The element type, in LLVM's spelling.
    lanes: int = 0  # 0 for a scalar.

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.kind}>" if self.lanes else self.kind

    @property
    def suffix(self) -> str:
        """The suffix that stands for this type in an intrinsic's name, such as `v8f32`."""
        element = f"f{BITS[self.kind]}" if self.kind in FLOATS else self.kind
        return f"v{self.lanes}{element}" if self.lanes else element


def _arithmetic(integer: str, real: str = "", *, swap: bool = False, identity: Any = None) -> Any:
    def method(self: Var, other: Any) -> Any:
        floating = self.kind in FLOATS
        if not floating and isinstance(other, int) and other == identity:
            return self
        a, b = self.k.promote(*((other, self) if swap else (self, other)))
        return self.k.binary(real if floating else integer, a, b)

    return method


def _comparison(integer: str, real: str) -> Any:
    def method(self: Var, other: Any) -> Var:
        a, b = self.k.promote(self, other)
        return self.k.binary(f"fcmp {real}" if a.kind in FLOATS else f"icmp {integer}", a, b, BOOL)

    return method


class Var:
    """A scalar or vector SSA value. A scalar that is combined with a vector is splatted."""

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

    __add__ = __radd__ = _arithmetic("add", "fadd", identity=0)
    __mul__ = __rmul__ = _arithmetic("mul", "fmul", identity=1)
    __sub__, __rsub__ = (
        _arithmetic("sub", "fsub", identity=0),
        _arithmetic("sub", "fsub", swap=True),
    )
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    # These operators are unsigned: they are meant for sizes and bit patterns.
    __floordiv__, __rfloordiv__ = _arithmetic("udiv", identity=1), _arithmetic("udiv", swap=True)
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
        """Call one of LLVM's element-wise intrinsics, such as "sqrt", on this value."""
        return self.k.apply(intrinsic, *self.k.promote(self, *others))

    def to(self, kind: str) -> Var:
        """Convert the value to another element type."""
        if kind == self.kind:
            return self
        if kind == BOOL:
            return self.differs(0)
        widens = BITS[kind] > BITS[self.kind]
        if self.kind in FLOATS:
            instruction = "fptosi" if kind not in FLOATS else "fpext" if widens else "fptrunc"
        elif kind in FLOATS:
            instruction = "uitofp" if self.kind == BOOL else "sitofp"
        else:
            instruction = "zext" if self.kind == BOOL else "sext" if widens else "trunc"
        return self.k.convert(instruction, self, kind)

    def bits_as(self, kind: str) -> Var:
        pointers = {(PTR, I64): "ptrtoint", (I64, PTR): "inttoptr"}
        return self.k.convert(pointers.get((self.kind, kind), "bitcast"), self, kind)

    def splat(self, lanes: int) -> Var:
        """Return a vector with this scalar in every lane. A vector is returned unchanged."""
        if self.lanes or not lanes:
            return self
        wide = Type(self.kind, lanes)
        first = self.k.emit(wide, f"insertelement {wide} poison, {self.typed}, i32 0")
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Var, positions: Sequence[int]) -> Var:
        """Return the lanes at `positions` of this vector concatenated with `other`."""
        order = self.k.vector(positions, I32)
        text = f"shufflevector {self.typed}, {other.typed}, {order.typed}"
        return self.k.emit(Type(self.kind, len(positions)), text)

    def reduce_lanes(self, combine: Callable[[Var, Var], Var]) -> Var:
        """Reduce the lanes to one scalar by combining them pairwise."""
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
    """Select `a` or `b`. If both are Python numbers, the result has the index type, i64."""
    if isinstance(condition, bool):
        return a if condition else b
    k = condition.k
    a, b = k.promote(a if isinstance(a, Var) or isinstance(b, Var) else k.constant(a, I64), b)
    return k.select(condition, a.splat(condition.lanes), b.splat(condition.lanes))


def fma(a: Any, b: Any, c: Any) -> Var:
    """Return `a * b + c`, rounded once."""
    first, *rest = next(x for x in (a, b, c) if isinstance(x, Var)).k.promote(a, b, c)
    return first.apply("fma", *rest)


def smaller(a: Any, b: Any) -> Any:
    return where(a < b, a, b)


def larger(a: Any, b: Any) -> Any:
    return where(a > b, a, b)


def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


def round_up(a: Any, step: Any) -> Any:
    return ceil_div(a, step) * step


class Lanes(NamedTuple):
    """The width of a load or store, which is 0 for a scalar, and the mask of its active lanes."""

    width: int = 0
    mask: Var | None = None

    def within(self, condition: Var | None) -> Lanes:
        """Return these lanes, with those that fail the condition masked off."""
        if condition is None:
            return self
        return Lanes(self.width, condition if self.mask is None else self.mask & condition)

    def satisfying(self, condition: Var) -> Var:
        """Return the mask of the active lanes that satisfy the condition."""
        return condition.splat(self.width) if self.mask is None else self.mask & condition


SCALAR = Lanes()


class Mutable:
    """A mutable variable, which a loop or a branch may assign through `value`."""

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
        self._k.line(f"store {new.splat(self._type.lanes).typed}, {self._address.typed}")


class _Function:
    def __init__(self, k: Module, header: str) -> None:
        self.k, self.header = k, header
        self.entry: list[str] = []
        self.prologue: list[str] = []
        self.lines = self.body = list[str]()
        self.captured: dict[Var, str] = {}

    def capture(self, outer: Var) -> str:
        """Return the local name of a caller's scalar, which a task loads from its capture table."""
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
    """An LLVM module being built. `str` returns its source."""

    current: _Function
    # Whether the target has fast float32 instructions for "exp2" and "quotient", accurate to 2 ulp.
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
        """Round a float32 to the nearest bfloat16, and return it as a float32."""
        bits = x.bits_as(I32)
        rounded = (bits + (0x7FFF + (bits >> 16 & 1))) & 0xFFFF0000
        return where(x.equals(x), rounded.bits_as(F32), float("nan"))

    def vector(self, numbers: Sequence[Any], kind: str) -> Var:
        text = ", ".join(f"{kind} {_literal(number, kind)}" for number in numbers)
        return Var(self, f"<{text}>", Type(kind, len(numbers)), None)

    def symbol(self, name: str) -> Var:
        """Return the address of one of the module's functions or globals."""
        return Var(self, f"@{SYMBOL}{name}", Type(PTR), None)

    def variable(self, name: str) -> Var:
        """Define a global pointer variable, initially null, and return its address."""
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
        """Return a Python int as an i64 constant. A `Var` is returned unchanged."""
        return number if isinstance(number, Var) else self.constant(number, I64)

    def promote(self, *operands: Any) -> list[Var]:
        """Convert the operands to a common type, by splatting scalars and typing Python numbers."""
        variables = [x for x in operands if isinstance(x, Var)]
        kind, lanes = variables[0].kind, max(x.lanes for x in variables)
        return [
            x.splat(lanes) if isinstance(x, Var) else self.constant(x, kind, lanes)
            for x in operands
        ]

    def intrinsic(self, name: str, result: Type | None, *arguments: Var) -> Any:
        types = ", ".join(str(x.type) for x in arguments)
        self._declared[name] = f"declare {result or 'void'} @llvm.{name}({types})"
        return self.call(Var(self, f"@llvm.{name}", Type(PTR), None), result, *arguments)

    def call(self, function: Var, result: Type | None, *arguments: Int) -> Any:
        actual = ", ".join(self.index(x).typed for x in arguments)
        text = f"call {result or 'void'} {function.text}({actual})"
        return self.emit(result, text) if result else self.line(text)

    def allocate(self, type: str, count: int) -> Var:
        """Allocate `count` elements on the stack, and return their address."""
        name = self.name()
        self.current.entry.append(f"{name} = alloca {type}, i64 {count}, align 64")
        return Var(self, name, Type(PTR), self.current)

    @contextlib.contextmanager
    def function(self, name: str, result: str, **parameters: str) -> Iterator[list[Var]]:
        """Define a function. Unless its result is "void", the body must end with `finish`."""
        formal = ", ".join(f"{kind} %{key}" for key, kind in parameters.items())
        outer = getattr(self, "current", None)
        self.current = inner = _Function(self, f"{result} @{SYMBOL}{name}({formal})")
        yield [Var(self, f"%{key}", Type(kind), inner) for key, kind in parameters.items()]
        self.line("ret void" if result == "void" else "unreachable")
        self._parts.append(inner)
        self.current = outer or inner

    def finish(self, result: Var) -> None:
        """Emit a return of `result` from the current function."""
        self.line(f"ret {result.typed}\n{self.name()[1:]}:")

    @contextlib.contextmanager
    def when(self, condition: Var | bool) -> Iterator[None]:
        """Emit a branch that runs the `with` block if the condition holds."""
        test = condition if isinstance(condition, Var) else self.constant(condition, BOOL)
        body, after = self.name(), self.name()
        self.line(f"br {test.typed}, label {body}, label {after}\n{body[1:]}:")
        yield
        self.line(f"br label {after}\n{after[1:]}:")

    def loop(self, stop: Int, *, start: Int = 0, step: Int = 1) -> Iterator[Any]:
        """Emit a counted loop. A static loop of at most one iteration emits no branch."""
        static = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
        if static and start + step >= stop:
            yield from [start] * bool(start < stop)
            return
        counter = Mutable(self.index(start))
        head, body, after = self.name(), self.name(), self.name()
        self.line(f"br label {head}\n{head[1:]}:")
        i = counter.value
        self.line(f"br {(i < stop).typed}, label {body}, label {after}\n{body[1:]}:")
        yield i
        counter.value = self.emit(i.type, f"add nsw {i.typed}, {self.index(step).text}")
        self.line(f"br label {head}\n{after[1:]}:")

    def loop_while(self, condition: Callable[[], Var]) -> Iterator[None]:
        """Emit a loop that runs the body while the condition holds."""
        head = self.name()
        self.line(f"br label {head}\n{head[1:]}:")
        with self.when(condition()):
            yield
            self.line(f"br label {head}\n{self.name()[1:]}:")

    def vector_loop(self, length: Int, lanes: int, like: Any = None) -> Iterator[tuple[Any, Lanes]]:
        """Loop over `length` elements, and yield each vector's offset and its active lanes.

        The body is emitted twice: for the full vectors, and for a masked tail. If `like` is a
        static multiple of `lanes`, then `length` is assumed to be one too, and there is no tail.
        """
        tail = 0 if isinstance(like, int) and like % lanes == 0 else length % lanes
        tail_start = length - tail
        for i in self.loop(tail_start, step=lanes):
            yield i, Lanes(lanes)
        if isinstance(tail, Var) or tail:
            with self.when(tail > 0):
                yield tail_start, self.first_lanes(tail, lanes)

    def first_lanes(self, count: Int, lanes: int) -> Lanes:
        """Return a vector of `lanes` lanes, of which the first `count` are active."""
        if isinstance(count, int):
            mask = self.vector([i < count for i in range(lanes)], BOOL)
            return Lanes(lanes, mask if count < lanes else None)
        return Lanes(
            lanes, self.vector(range(lanes), I32) < larger(smaller(count, lanes), 0).to(I32)
        )

    def lanes_from(self, start: Int, length: Int, lanes: int) -> Lanes:
        """Return the active lanes at `start`, a multiple of `lanes`, in `length` elements."""
        is_full = isinstance(length, int) and length % lanes == 0
        return Lanes(lanes) if is_full else self.first_lanes(length - start, lanes)


def _literal(number: Any, kind: str) -> str:
    if kind == PTR:
        return "null"
    if kind in FLOATS:
        with np.errstate(over="ignore"):
            exact = float(number if kind == F64 else np.float32(number))
        return f"0x{struct.pack('>d', exact).hex()}"
    half = 1 << BITS[kind] - 1
    return str((int(number) + half) % (2 * half) - half)
