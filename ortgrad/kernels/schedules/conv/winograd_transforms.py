"""The matrices of Winograd's F(4x4, 3x3), each as a function of a column of vectors."""

from __future__ import annotations

from collections.abc import Callable

from ortgrad.kernels.codegen.language import Lanes, Var, fma
from ortgrad.kernels.codegen.pointers import Pointer

# The interpolation points are 0, ±P, ±Q and infinity. These values give far smaller rounding errors
# than the usual 1 and 2.
P, Q = 0.625, 1.5
_AT_0, _AT_P, _AT_Q = (
    1 / (P * Q) ** 2,
    1 / (2 * P**2 * (P**2 - Q**2)),
    1 / (2 * Q**2 * (Q**2 - P**2)),
)

Transform = Callable[..., list[Var]]


def source(d0: Var, d1: Var, d2: Var, d3: Var, d4: Var, d5: Var) -> list[Var]:
    """Return Bᵀ d."""
    middle = []
    for point, other in ((P, Q), (Q, P)):
        even, odd = fma(d2, -(other**2), d4), fma(d1, -(other**2), d3)
        middle += [fma(odd, point, even), fma(odd, -point, even)]
    first, last = (
        fma(a, (P * Q) ** 2, fma(b, -(P**2 + Q**2), c)) for a, b, c in ((d0, d2, d4), (d1, d3, d5))
    )
    return [first, *middle, last]


def weight(w0: Var, w1: Var, w2: Var) -> list[Var]:
    """Return G w."""
    middle = []
    for point, scale in ((P, _AT_P), (Q, _AT_Q)):
        even = fma(w2, scale * point**2, w0 * scale)
        middle += [fma(w1, scale * point, even), fma(w1, -scale * point, even)]
    return [w0 * _AT_0, *middle, w2]


def result(m0: Var, m1: Var, m2: Var, m3: Var, m4: Var, m5: Var) -> list[Var]:
    """Return Aᵀ m."""
    even_p, odd_p, even_q, odd_q = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return [
        m0 + even_p + even_q,
        fma(odd_p, P, odd_q * Q),
        fma(even_p, P**2, even_q * Q**2),
        fma(odd_p, P**3, fma(odd_q, Q**3, m5)),
    ]


def result_gradient(y0: Var, y1: Var, y2: Var, y3: Var) -> list[Var]:
    """Return A dy."""
    middle = []
    for point in (P, Q):
        even, odd = fma(y2, point**2, y0), fma(y3, point**2, y1)
        middle += [fma(odd, point, even), fma(odd, -point, even)]
    return [y0, *middle, y3]


def weight_gradient(m0: Var, m1: Var, m2: Var, m3: Var, m4: Var, m5: Var) -> list[Var]:
    """Return Gᵀ m."""
    even_p, even_q = (m1 + m2) * _AT_P, (m3 + m4) * _AT_Q
    return [
        fma(m0, _AT_0, even_p + even_q),
        fma(m1 - m2, _AT_P * P, (m3 - m4) * (_AT_Q * Q)),
        fma(even_p, P**2, fma(even_q, Q**2, m5)),
    ]


def transform_2d(
    transform: Transform, side: int, read: Callable[[int], Var], address: Callable[[int], Pointer]
) -> None:
    """Transform a square's columns, then its rows. Elements are numbered row by row."""
    columns = [transform(*(read(i * side + j) for i in range(side))) for j in range(side)]
    for i, row in enumerate(zip(*columns, strict=True)):
        for j, vector in enumerate(transform(*row)):
            address(i * len(columns[0]) + j).store(vector, Lanes(vector.lanes))
