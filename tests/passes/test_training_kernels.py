"""The fused gradient kernels of onnxruntime-training."""

import onnx
import pytest
import torch
from torch.nn import functional as F

import ortgrad
from tests.eager_check import Lambda, compare, rand
from tests.text_models import operators

pytestmark = pytest.mark.training_build


def fused_in_backward(function, x, folder):
    options = ortgrad.DebugOptions(save_onnx=True, onnx_prefix="m", save_path=folder)
    compare(ortgrad.ORTModule(Lambda(function), options, fallback="never"), Lambda(function), x)
    graphs = [onnx.load(path).graph for path in folder.glob("m_backward_optimized*.onnx")]
    assert graphs
    return {name for graph in graphs for name in operators(graph) if "Grad" in name}


def activations(x):
    return x.sigmoid(), x.tanh(), F.silu(x), x.softmax(-1), x.softmax(0), x.relu(), F.gelu(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_backward_graph_has_the_faster_fused_kernels(dtype, tmp_path):
    found = fused_in_backward(activations, rand(30, 40, dtype=dtype), tmp_path)
    assert found == {"SigmoidGrad", "TanhGrad", "QuickGeluGrad", "SoftmaxGrad_13"}


def test_float64_keeps_the_standard_forms(tmp_path):
    assert not fused_in_backward(activations, rand(3, 4, dtype=torch.float64), tmp_path)
