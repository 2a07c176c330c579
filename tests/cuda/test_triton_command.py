"""The cases of `benchmarks.triton_kernels`, in the interpreter and with no ONNX Runtime session."""

import pytest
import torch

from benchmarks import triton_kernels
from tests.cuda.interpreter import InterpretedGpu

pytestmark = pytest.mark.triton
QUICK = {("dropout_add_norm", torch.bfloat16), ("cross_entropy", torch.float32)}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[pytest.mark.slow] * ((name, dtype) not in QUICK))
        for name in [*triton_kernels.CASES, triton_kernels.UPDATE]
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
    ],
    ids=str,
)
def test_a_case_equals_eager(name, dtype):
    gpu = InterpretedGpu()
    assert triton_kernels.error_of(name, gpu, dtype, [(8, 64), (5, 37), (4, 300)]) <= 1
    assert gpu.launches >= 6
