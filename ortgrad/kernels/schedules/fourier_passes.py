"""The complex FFT of a block of signals, by Stockham's passes or Bluestein's convolution."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ortgrad.kernels.codegen.elementary import polynomial
from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import (
    F64,
    I64,
    PTR,
    Int,
    Lanes,
    Mutable,
    Type,
    Var,
    fma,
    where,
)
from ortgrad.kernels.codegen.pointers import Pointer

# A kernel for a dynamic length has code for each of the first radices, so those are few.
_RADICES, _STATIC_RADICES = (8, 4, 2, 3, 5, 7), (11, 13, 17, 19)
_COS = [(-1) ** n / math.factorial(2 * n) for n in range(10)]
_SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(10)]


@dataclass(frozen=True)
class Complex:
    real: Any
    imag: Any

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Any) -> Complex:
        if not isinstance(other, Complex | complex):
            return Complex(self.real * other, self.imag * other)
        real = fma(self.real, other.real, -(self.imag * other.imag))
        return Complex(real, fma(self.real, other.imag, self.imag * other.real))

    def plus(self, other: Complex, factor: float) -> Complex:
        """Return `self + other * factor`, by FMAs."""
        return Complex(fma(other.real, factor, self.real), fma(other.imag, factor, self.imag))

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def times_i(self) -> Complex:
        """Return this number times i."""
        return Complex(-self.imag, self.real)


def butterfly(x: Sequence[Complex]) -> list[Complex]:
    """Return the DFT of a few values, as straight-line code."""
    count, half = len(x), len(x) // 2
    if count == 1:
        return list(x)
    if count % 2 == 0:
        even, odd = butterfly(x[::2]), butterfly(x[1::2])
        for i in range(1, half):
            root = cmath.exp(-2j * math.pi * i / count)
            odd[i] = Complex(odd[i].imag, -odd[i].real) if 4 * i == count else odd[i] * root
        return [*map(Complex.__add__, even, odd), *map(Complex.__sub__, even, odd)]
    sums, differences = (
        [f(x[j], x[-j]) for j in range(1, half + 1)] for f in (Complex.__add__, Complex.__sub__)
    )
    y = [sum(sums, x[0])] * count
    for i in range(1, half + 1):
        angles = [2 * math.pi * (i * j % count) / count for j in range(1, half + 1)]
        cosines, sines = x[0], differences[0] * math.sin(angles[0])
        for term, angle in zip(sums, angles, strict=True):
            cosines = cosines.plus(term, math.cos(angle))
        for term, angle in zip(differences[1:], angles[1:], strict=True):
            sines = sines.plus(term, math.sin(angle))
        y[i], y[-i] = cosines - sines.times_i(), cosines + sines.times_i()
    return y


@dataclass(frozen=True)
class Planes:
    """A complex array, stored as real parts with the imaginary parts `gap` elements further."""

    real: Pointer
    gap: Any

    @property
    def imag(self) -> Pointer:
        return self.real + self.gap

    def __getitem__(self, offset: Int) -> Complex:
        return self.load(offset, Lanes())

    def load(self, offset: Int, lanes: Lanes) -> Complex:
        return Complex(*((part + offset).load(lanes) for part in (self.real, self.imag)))

    def store(self, offset: Int, z: Complex, lanes: Lanes) -> None:
        (self.real + offset).store(z.real, lanes)
        (self.imag + offset).store(z.imag, lanes)

    def swapped(self) -> Planes:
        """Swap the real and imaginary parts. A transform between swapped planes is the inverse."""
        return Planes(self.imag, -self.gap)

    def where(self, condition: Var | bool, other: Planes) -> Planes:
        """Select these planes if the condition holds, or else `other`, which has the same gap."""
        return Planes(
            Pointer(where(condition, self.real.address, other.real.address), self.real.kind),
            self.gap,
        )

    def fill_roots(self, count: Int, steps: Callable[[Var], Var], length: Int, lanes: int) -> None:
        """Set element j to exp(-2 pi i steps(j) / length). Full vectors are written."""
        k = self.real.k
        size = k.index(length).to(F64)
        for j in k.loop(count, step=lanes):
            quarters = steps(k.vector(range(lanes), F64) + k.index(j).to(F64)) * 4
            rounded = (quarters / size).apply("roundeven")
            angle = fma(-rounded, size, quarters) / size * (math.pi / 2)
            cos, sin = polynomial(angle * angle, _COS), polynomial(angle * angle, _SIN) * angle
            quadrant = rounded - (rounded / 4).apply("floor") * 4
            odd = quadrant.equals(1) | quadrant.equals(3)
            cos, sin = where(odd, -sin, cos), where(odd, cos, sin)
            root = Complex(where(quadrant > 1, -cos, cos), where(quadrant > 1, sin, -sin))
            self.store(j, root, Lanes(lanes))


class Rows:
    """Accesses a block's rows. A row holds one element from each of `width` signals."""

    def __init__(self, k: Kernel, width: Int, lanes: int) -> None:
        self.k, self.width, self.lanes = k, width, lanes
        self.is_full = isinstance(width, int) and width == lanes

    @property
    def active(self) -> Lanes:
        return self.k.first_lanes(self.width, self.lanes)

    def load(self, planes: Planes, row: Int) -> Complex:
        return planes.load(row * self.width, self.active)

    def store(self, planes: Planes, row: Int, z: Complex) -> None:
        planes.store(row * self.width, z, self.active)


class Transform:
    """An FFT of one length. Create it in the kernel's body, and `prepare` it in each worker."""

    def __init__(self, k: Kernel, kind: str, length: Int) -> None:
        self.k, self.kind, self.length, self.lanes = k, kind, length, k.processor.lanes(kind)
        # A length with a large prime factor uses Bluestein's method, padded to a power of two.
        if isinstance(length, int):
            self.convolves: Any = int(math.prod(_factors(length)) < length)
            self.padded_length: Any = (
                1 << (2 * length - 2).bit_length() if self.convolves else length
            )
        else:
            rest, padded_length = Mutable(length), Mutable(k.index(1))
            for radix in _RADICES:
                for _ in _dividing(k, rest, radix):
                    pass
            for _ in k.loop_while(lambda: padded_length.value < 2 * length - 1):
                padded_length.value *= 2
            self.convolves = (rest.value > 1).to(I64)
            self.padded_length = where(rest.value > 1, padded_length.value, length)
        self._table = self.padded_length + self.lanes
        self.table_size = self._table * (2 + 4 * self.convolves)

    def prepare(self, rows: Rows, tables: Pointer, first: Planes, second: Planes) -> None:
        """Fill the tables of twiddle factors and chirps. Both blocks are overwritten."""
        k, length, padded_length, self.rows = self.k, self.length, self.padded_length, rows
        self._define_passes()
        self._roots, self._chirp, self._response = (
            Planes(tables + 2 * i * self._table, self._table) for i in range(3)
        )
        self._roots.fill_roots(padded_length, lambda j: j, padded_length, self.lanes)
        for _ in k.loop(self.convolves):
            self._chirp.fill_roots(length, lambda j: j * j, 2 * length, self.lanes)
            self._clear(first, length, padded_length)
            for i in k.loop(length):
                for row in (i, where(i > 0, padded_length - i, 0)):
                    rows.store(first, row, self._chirp[i].conj())
            result, _ = self._passes(first, second)
            for i in k.loop(padded_length):
                self._response.store(
                    i, result[i * rows.width] * (1 / k.index(padded_length).to(self.kind)), Lanes()
                )

    def __call__(self, source: Planes, scratch: Planes) -> tuple[Planes, Planes]:
        """Transform `source`. Return the block that holds the result, and then the other block."""
        for _ in self.k.loop(self.convolves):
            self._multiply(source, self._chirp, self.length)
            self._clear(source, self.length, self.padded_length)
        result, other = self._passes(source, scratch)
        for _ in self.k.loop(self.convolves):
            self._multiply(result, self._response, self.padded_length)
            # A second transform moves the data back to `source`.
            self._passes(result.swapped(), other.swapped())
            self._multiply(source, self._chirp, self.length)
        in_source = self.convolves > 0
        return source.where(in_source, result), scratch.where(in_source, other)

    def _clear(self, planes: Planes, start: Int, stop: Int) -> None:
        for i in self.k.loop(stop, start=start):
            self.rows.store(planes, i, Complex(0, 0))

    def _multiply(self, planes: Planes, factors: Planes, count: Int) -> None:
        for i in self.k.loop(count):
            self.rows.store(planes, i, self.rows.load(planes, i) * factors[i])

    def _passes(self, source: Planes, scratch: Planes) -> tuple[Planes, Planes]:
        k = self.k
        addresses = (planes.real.address for planes in (source, scratch, self._roots))
        sizes = source.gap, self._table, self.padded_length, self.rows.width
        in_second = k.call(k.symbol("passes"), Type(I64), *addresses, *sizes) > 0
        return scratch.where(in_second, source), source.where(in_second, scratch)

    def _define_passes(self) -> None:
        """Define the function `passes`, which returns whether the result is in its second block."""
        k, pointers = self.k, dict.fromkeys(("given", "free", "roots"), PTR)
        sizes = dict.fromkeys(("gap", "root_gap", "room", "width"), I64)
        with k.function("passes", I64, **pointers, **sizes) as arguments:
            a, b, table, gap, root_gap, padded_length, width = arguments
            source, scratch = (Planes(Pointer(address, self.kind), gap) for address in (a, b))
            roots = Planes(Pointer(table, self.kind), root_gap)
            rows = Rows(
                k, self.rows.width if isinstance(self.rows.width, int) else width, self.lanes
            )
            if isinstance(self.padded_length, int):
                radices = _factors(self.padded_length)
                for i, radix in enumerate(radices):
                    blocks = (scratch, source) if i % 2 else (source, scratch)
                    before, after = math.prod(radices[:i]), math.prod(radices[i + 1 :])
                    _pass(rows, *blocks, roots, radix, before, after)
                k.finish(k.index(len(radices) % 2))
                return
            done, rest, in_second = Mutable(k.index(1)), Mutable(padded_length), Mutable(k.index(0))
            for radix in _RADICES:
                for _ in _dividing(k, rest, radix):
                    blocks = (
                        scratch.where(in_second.value > 0, source),
                        source.where(in_second.value > 0, scratch),
                    )
                    _pass(rows, *blocks, roots, radix, done.value, rest.value)
                    done.value, in_second.value = done.value * radix, 1 - in_second.value
            k.finish(in_second.value)


def _factors(length: int) -> list[int]:
    """Return the factors of the length that have a butterfly."""
    factors = []
    for radix in (*_RADICES, *_STATIC_RADICES):
        while length % radix == 0:
            factors.append(radix)
            length //= radix
    return factors


def _dividing(k: Kernel, rest: Mutable, radix: int) -> Iterator[None]:
    """Divide `rest` by the radix as often as possible, and run the body after each division."""
    for _ in k.loop_while(lambda: (rest.value % radix).equals(0) & (rest.value > 0)):
        rest.value //= radix
        yield


def _pass(
    rows: Rows, source: Planes, target: Planes, roots: Planes, radix: int, done: Any, rest: Any
) -> None:
    """Split each of `done` interleaved transforms into `radix` of the length `rest`."""
    k, stride = rows.k, done * rows.width
    for i in k.loop(rest):
        twiddles = [] if isinstance(i, int) else [roots[i * j * done] for j in range(1, radix)]
        for offset, lanes in _vectors(rows, stride):
            y = butterfly(
                [source.load((i + j * rest) * stride + offset, lanes) for j in range(radix)]
            )
            y[1 : len(twiddles) + 1] = map(Complex.__mul__, y[1:], twiddles)
            for j, z in enumerate(y):
                target.store((i * radix + j) * stride + offset, z, lanes)


def _vectors(rows: Rows, length: Any) -> Iterator[tuple[Int, Lanes]]:
    """Loop over vectors. Unlike `Kernel.vector_loop`, this emits the body only once."""
    is_full = rows.is_full or (isinstance(length, int) and length % rows.lanes == 0)
    for offset in rows.k.loop(length, step=rows.lanes):
        yield (
            offset,
            Lanes(rows.lanes) if is_full else rows.k.first_lanes(length - offset, rows.lanes),
        )
