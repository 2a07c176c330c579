"""Helpers for laying out and filling scratch arrays."""

from __future__ import annotations

from typing import Any

from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import BITS, Int, Lanes, ceil_div, larger, round_up
from ortgrad.kernels.codegen.pointers import Pointer


def padded_stride(length: Any, kind: str) -> Any:
    """Round a length up to an odd number of cache lines, so that rows do not evict each other."""
    line = 512 // BITS[kind]
    return (ceil_div(length, line) | 1) * line


def even_block_length(count: Any, longest: Any, grain: int) -> Any:
    """Return a block length that splits `count` evenly, rounded up to a multiple of `grain`."""
    blocks = larger(ceil_div(count, longest), 1)
    return larger(round_up(ceil_div(count, blocks), grain), grain)


def fill(k: Kernel, memory: Pointer, length: Int, lanes: int, number: float = 0) -> None:
    """Fill an array with a number. The length is rounded up to full vectors."""
    for j in k.loop(length, step=lanes):
        (memory + j).store(number, Lanes(lanes))
