"""Following axes through a change of shape."""

from __future__ import annotations

from collections.abc import Sequence

import sympy

from ortgrad.graph.inference import expression
from ortgrad.graph.values import Dim


def matching_axes(old: Sequence[Dim], new: Sequence[Dim]) -> list[tuple[list[int], list[int]]]:
    """Pairs of the shortest runs of axes that a reshape maps to each other.

    Axes of length 1 are left out.
    """
    sides = [[i for i, dim in enumerate(shape) if dim != 1] for shape in (old, new)]
    ends = [
        {
            sympy.expand(sympy.prod(expression(shape[i]) for i in axes[:end])): end
            for end in range(1, len(axes))
        }
        for shape, axes in zip((old, new), sides, strict=True)
    ]
    cuts = [(end, ends[1][count]) for count, end in ends[0].items() if count in ends[1]]
    bounds = zip([(0, 0), *cuts], [*cuts, (None, None)], strict=True)
    return [(sides[0][a:c], sides[1][b:d]) for (a, b), (c, d) in bounds]
