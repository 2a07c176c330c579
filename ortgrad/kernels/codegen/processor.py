"""The processors that kernels are generated for."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm

from ortgrad.kernels.codegen.language import BITS


class Processor(NamedTuple):
    triple: str
    name: str
    features: str
    vector_bits: int
    registers: int
    cache_bytes: int  # How much of the L2 cache one core can rely on.

    def lanes(self, kind: str) -> int:
        return self.vector_bits // BITS[kind]


NEON = Processor("aarch64-unknown-linux-gnu", "generic", "+neon", 128, 32, 2**18)
# On these processors two threads may share an L2 cache, and an L2 miss is expensive.
_SKYLAKES = ("skylake-avx512", "cascadelake", "cooperlake")


@functools.cache
def host_variants() -> tuple[Processor, ...]:
    """Return a variant for each vector width of this host, widest first, or () if unsupported."""
    triple, name = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if triple.startswith(("aarch64", "arm64")):
        return (NEON._replace(triple=triple, name=name),)
    features = llvm.get_host_cpu_features()
    if not triple.startswith("x86_64") or not all(map(features.get, ("avx2", "fma", "f16c"))):
        return ()
    widest = Processor(
        triple, name, features.flatten(), 512, 32, 2**18 if name in _SKYLAKES else 2**19
    )
    has_512 = all(features.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl"))
    if has_512:
        features.update({key: False for key in features if key.startswith(("avx512", "avx10"))})
    narrow = [Processor(triple, name, features.flatten(), bits, 16, 2**18) for bits in (256, 128)]
    return (*[widest] * has_512, *narrow)


def code_obstacle() -> str:
    """Return why this process cannot run generated code, or "" if it can."""
    if os.name != "posix":
        return "they are not generated for this operating system"
    if not host_variants():
        return "this processor has neither AVX2 nor NEON"
    try:
        llvm.check_jit_execution()
    except OSError:
        return "this host forbids executable memory"
    return ""
