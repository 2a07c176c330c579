"""Max pooling and its gradient. The lanes run along the channels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ortgrad.kernels.conv.stencils import Geometry, Stencil, unravel
from ortgrad.kernels.endings import Ending
from ortgrad.kernels.kernel import Kernel, portion
from ortgrad.kernels.language import I32, I64, Cell, Lanes, Var, where
from ortgrad.kernels.memory import Pointer
from ortgrad.kernels.pointwise import is_nan
from ortgrad.kernels.polynomial import product


def _windows(k: Kernel, g: Geometry) -> Iterator[tuple[Any, Any, Pointer, Var]]:
    """Each pixel of the result: its image, its number, the pixels that it reads, how many."""
    stencil = Stencil(k, g)
    points = math.prod(stencil.grid)
    workers = k.workers(points, points * k.size(g.result[-1]) * g.taps)
    arrays = k.scratch(I64, workers, stencil.lines)
    for worker in k.parallel(workers):
        (pixels,), (first, last) = arrays(worker), portion(points, worker, workers)
        for number in k.loop(last, start=first):
            point = unravel(number, stencil.grid)
            for phase in stencil.phases():
                target, is_due = stencil.target(point, phase)
                with k.when(is_due):
                    count = Cell(k.index(0))
                    for line in k.loop(phase.last, start=phase.first):
                        pixels[count.value], exists = stencil.source(point, line)
                        count.value += exists.to(I64)
                    yield point[0], target, pixels, count.value


def maxima(k: Kernel, g: Geometry, x: Pointer, winners: Pointer | None, ending: Ending) -> None:
    """A window's last NaN wins, or else its first largest element."""
    channels, area = k.size(g.result[-1]), k.size(product(g.source[1:-1]))
    width = k.processor.lanes(x.kind)
    for image, target, pixels, count in _windows(k, g):
        result = Pointer.on_stack(k, x.kind, width)
        for j, lanes in k.vectors(channels, width):
            best = Cell(k.constant(-math.inf, x.kind, width))
            place = Cell((pixels[0] - image * area).to(I32).spread(width))
            for i in k.loop(count):
                found = (x + (pixels[i] * channels + j)).load(lanes)
                wins = (found > best.value) | is_nan(found)
                best.value = where(wins, found, best.value)
                place.value = where(wins, (pixels[i] - image * area).to(I32), place.value)
            result.store(best.value, Lanes(width))
            ending.finish(result, target, j, lanes)
            if winners:
                (winners + (target * channels + j)).store(place.value, lanes)


def gradient(k: Kernel, g: Geometry, dy: Pointer, winners: Pointer, ending: Ending) -> None:
    """Each pixel asks the windows that hold it whether it won."""
    channels, area = k.size(g.result[-1]), k.size(product(g.result[1:-1]))
    width = k.processor.lanes(dy.kind)
    for image, target, pixels, count in _windows(k, g):
        result, own = Pointer.on_stack(k, dy.kind, width), k.index(target - image * area).to(I32)
        for j, lanes in k.vectors(channels, width):
            total = Cell(k.constant(0, dy.kind, width))
            for i in k.loop(count):
                at = pixels[i] * channels + j
                total.value += where(
                    (winners + at).load(lanes).equals(own), (dy + at).load(lanes), 0
                )
            result.store(total.value, Lanes(width))
            ending.finish(result, target, j, lanes)
