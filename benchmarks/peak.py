"""The most multiplications and additions that this machine's cores can do in a second."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from ortgrad.kernels.codegen.compiler import addresses
from ortgrad.kernels.codegen.language import F32, PTR, Lanes, Module, Mutable, fma
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.codegen.processor import host_variants

SUMS, STEPS = 12, 2**22  # Enough independent sums to keep every unit busy.


def fma_peak() -> float:
    """In float32, on PyTorch's number of threads, with nothing read from memory."""
    processor, k = host_variants()[0], Module()
    lanes = Lanes(processor.lanes(F32))
    with k.function("spin", "void", data=PTR) as (data,):
        rows = [Pointer(data, F32) + i * lanes.width for i in range(SUMS)]
        x, sums = rows[0].load(lanes), [Mutable(row.load(lanes)) for row in rows]
        for _ in k.loop(STEPS):
            for total in sums:
                total.value = fma(x, x, total.value)
        for row, total in zip(rows, sums, strict=True):
            row.store(total.value, lanes)
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(*addresses(str(k), processor, ["spin"]))
    memory = torch.zeros(torch.get_num_threads(), SUMS * lanes.width)
    times = []
    with ThreadPoolExecutor(len(memory)) as pool:
        for _ in range(20):
            start = time.perf_counter()
            list(pool.map(spin, [row.data_ptr() for row in memory]))
            times.append(time.perf_counter() - start)
    return 2 * memory.numel() * STEPS / min(times)
