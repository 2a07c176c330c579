"""The stand-ins carry eager's own fast paths, so that its launches are a fair measure."""

import ctypes

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from tests.cuda import standins
from tests.cuda.checks import CUDA, streams

pytestmark = pytest.mark.standins


def launched(function, *shape, dtype=torch.float32):
    x = torch.ones(shape, device=CUDA, dtype=dtype, requires_grad=True)
    with standins.logged() as calls:
        tree_leaves(function(x))[0].sum().backward()
    assert streams(calls) == {(0, 0)}
    return [f"{call.name} {call.detail}" for call in standins.launches(calls)]


@pytest.mark.parametrize(
    ("layer", "count"),
    [
        (nn.Conv1d(4, 4, 1), 3),
        (nn.BatchNorm1d(4), 2),
        (nn.GRU(4, 6, 2, bias=False), 3),
        (nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3), 3),
    ],
    ids=["Conv", "BatchNorm", "GRU", "LSTM"],
)
@pytest.mark.filterwarnings("error:RNN module weights")
def test_eager_calls_cudnn(layer, count):
    assert sum(name.startswith("cudnn") for name in launched(layer.to(CUDA), 2, 4, 4)) == count


@pytest.mark.parametrize(
    ("backend", "kernel"),
    [("FLASH", "flash_bwd"), ("EFFICIENT", "fmha_cutlassB"), ("CUDNN", "cudnnBackendExecute")],
)
def test_eager_runs_fused_attention(backend, kernel):
    with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
        names = launched(
            lambda x: F.scaled_dot_product_attention(x, x, x), 1, 2, 64, 64, dtype=torch.bfloat16
        )
    assert any(kernel in name for name in names)


def test_the_driver_launches_a_module_s_function_in_its_context():
    driver, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p
    context, module, function = pointer(), pointer(), pointer()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 1)
    driver.cuModuleLoadData(ctypes.byref(module), b"")
    driver.cuModuleGetFunction(ctypes.byref(function), module, b"fused")
    with standins.logged() as calls:
        driver.cuCtxPushCurrent_v2(context)
        driver.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, pointer(7), None, None)
        driver.cuCtxPopCurrent_v2(None)
    assert [(c.device, c.stream, c.detail) for c in standins.kernels(calls)] == [(1, 7, "fused")]
    assert torch.cuda.current_device() == 0
