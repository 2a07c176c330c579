"""The code for AArch64 compiles, on any machine."""

import pytest

from ortgrad.kernels.codegen import compiler
from ortgrad.kernels.codegen.processor import NEON
from ortgrad.runtime import bridge
from tests.kernels import test_pointwise
from tests.kernels.graphs import BF16, F16, F32, F64, Setting, generated
from tests.kernels.large import LARGE

CASES = LARGE | {"formulas": (test_pointwise.case_for(test_pointwise.pointwise.REAL), {})}
_AARCH64 = 183  # The machine number in an ELF header.


def machine(source):
    code = compiler.object_code(source, NEON)
    assert code.startswith(b"\x7fELF")
    return int.from_bytes(code[18:20], "little")


def settings():
    for name in CASES:
        for dtype in (F32, F64, F16, BF16):
            quick = dtype == F32 or name == "formulas"
            yield pytest.param(name, dtype, marks=[] if quick else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "dtype"), list(settings()), ids=str)
@pytest.mark.sampled(8)
def test_kernels_compile(name, dtype):
    case, sizes = CASES[name]
    compiled = generated(case, Setting(NEON, dtype), sizes if dtype == F64 else None)
    assert set(map(machine, compiled.lowered.code)) == {_AARCH64}


def test_the_bridge_compiles():
    assert machine(bridge.source()) == _AARCH64
