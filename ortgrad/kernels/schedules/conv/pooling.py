"""Max pooling and its gradient. The lanes run along the channels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import I32, I64, Lanes, Mutable, Var, where
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.codegen.pointwise import is_nan
from ortgrad.kernels.schedules.conv.stencils import Geometry, Stencil, unravel
from ortgrad.kernels.schedules.matmul.epilogues import Epilogue
from ortgrad.kernels.symbolic.polynomial import product


def _windows(k: Kernel, g: Geometry) -> Iterator[tuple[Any, Any, Pointer, Var]]:
    """Loop over the result's pixels in parallel.

    Yield the image, the pixel's number, an array of the source pixels that it reads, and their
    count.
    """
    stencil = Stencil(k, g)
    points = math.prod(stencil.grid)
    workers = k.workers(points, points * k.size(g.result[-1]) * g.taps)
    arrays = k.scratch(I64, workers, stencil.lines)
    for worker in k.parallel(workers):
        (pixels,), (first, last) = arrays(worker), portion(points, worker, workers)
        for number in k.loop(last, start=first):
            point = unravel(number, stencil.grid)
            for phase in stencil.phases():
                target, in_bounds = stencil.target(point, phase)
                with k.when(in_bounds):
                    count = Mutable(k.index(0))
                    for line in k.loop(phase.last, start=phase.first):
                        pixels[count.value], exists = stencil.source(point, line)
                        count.value += exists.to(I64)
                    yield point[0], target, pixels, count.value


def maxima(k: Kernel, g: Geometry, x: Pointer, indices: Pointer | None, epilogue: Epilogue) -> None:
    """Compute the max pool. The index is the window's last NaN, or else its first maximum."""
    channels, area = k.size(g.result[-1]), k.size(product(g.source[1:-1]))
    width = k.processor.lanes(x.kind)
    for image, target, pixels, count in _windows(k, g):
        result = Pointer.on_stack(k, x.kind, width)
        for j, lanes in k.vector_loop(channels, width):
            best = Mutable(k.constant(-math.inf, x.kind, width))
            index = Mutable((pixels[0] - image * area).to(I32).splat(width))
            for i in k.loop(count):
                value = (x + (pixels[i] * channels + j)).load(lanes)
                wins = (value > best.value) | is_nan(value)
                best.value = where(wins, value, best.value)
                index.value = where(wins, (pixels[i] - image * area).to(I32), index.value)
            result.store(best.value, Lanes(width))
            epilogue.apply(result, target, j, lanes)
            if indices:
                (indices + (target * channels + j)).store(index.value, lanes)


def gradient(k: Kernel, g: Geometry, dy: Pointer, indices: Pointer, epilogue: Epilogue) -> None:
    """Compute the gradient by gathering: each pixel sums the windows that selected it."""
    channels, area = k.size(g.result[-1]), k.size(product(g.result[1:-1]))
    width = k.processor.lanes(dy.kind)
    for image, target, pixels, count in _windows(k, g):
        result, index = Pointer.on_stack(k, dy.kind, width), k.index(target - image * area).to(I32)
        for j, lanes in k.vector_loop(channels, width):
            total = Mutable(k.constant(0, dy.kind, width))
            for i in k.loop(count):
                at = pixels[i] * channels + j
                total.value += where(
                    (indices + at).load(lanes).equals(index), (dy + at).load(lanes), 0
                )
            result.store(total.value, Lanes(width))
            epilogue.apply(result, target, j, lanes)
