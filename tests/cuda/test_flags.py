"""PyTorch's flags for cuBLAS and cuDNN, as they reach ONNX Runtime's own kernels."""

import pytest
import torch
from torch import nn
from torch.backends import cudnn

import ortgrad
from ortgrad.runtime.ort import release
from tests.cuda.checks import CUDA, given, warm_step, wrap
from tests.eager_check import Lambda

pytestmark = pytest.mark.standins


def cnn(features=2):
    layers = nn.Conv1d(2, 2, 1), nn.Flatten(), nn.Linear(6, features)
    return nn.Sequential(*layers).to(CUDA)


def engines(calls):
    """The type of each convolution, and whether it had tensor cores."""
    details = [call.detail.split() for call in calls if call.name == "cudnnBackendExecute"]
    return {(words[0], "tensor-cores" in words) for words in details}


def single_products(calls):
    return {call.detail for call in calls if call.name.startswith("cublasSgemm")}


@pytest.mark.parametrize("allowed", ["ieee", "tf32"])
def test_tf32_follows_pytorch(allowed, precision):
    other = "ieee" if allowed == "tf32" else "tf32"
    for owner, layer in (("matmul", nn.Linear(3, 3)), ("conv", nn.Conv1d(2, 2, 1))):
        precision(torch.backends.cuda.matmul, allowed if owner == "matmul" else other)
        precision(cudnn.conv, allowed if owner == "conv" else other)
        calls = warm_step(wrap(layer.to(CUDA)), given(2, 2, 3))
        if owner == "conv":
            assert engines(calls) == {("float32", allowed == "tf32")}
        else:
            assert single_products(calls) == {allowed.replace("ieee", "float32")}


def test_a_classifier_leaves_tf32_to_its_convolutions_and_takes_none():
    calls = warm_step(wrap(cnn()), given(2, 2, 3))
    assert engines(calls) == {("float32", True)}
    assert "tf32" not in single_products(calls)


def test_large_float32_products_stay_in_float32():
    calls = warm_step(wrap(cnn(2**14)), given(2**6, 2, 3))
    assert single_products(calls) == {"float32"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_convolutions_keep_their_type_and_tensor_cores(dtype, precision):
    precision(cudnn.conv, "ieee")
    calls = warm_step(wrap(cnn().to(dtype)), given(2, 2, 3, dtype=dtype))
    if dtype == torch.float16 or release() >= (1, 27):
        assert engines(calls) == {(str(dtype).removeprefix("torch."), True)}
    else:  # TF32 holds a bfloat16 exactly.
        assert all(tensor_cores for _, tensor_cores in engines(calls))


@pytest.mark.parametrize("flag", ["deterministic", "benchmark"])
def test_a_flag_that_cannot_reach_a_convolution_leaves_it_to_pytorch(flag, monkeypatch):
    x, earlier = given(2, 2, 3), wrap(cnn(), "warn")
    earlier(x)
    monkeypatch.setattr(cudnn, flag, True)
    for model in (wrap(cnn(), "warn"), earlier):
        with pytest.warns(ortgrad.FallbackWarning, match=f"conv1d.*{flag}"):
            calls = warm_step(model, x)
        convolutions = [call for call in calls if call.name == "cudnnBackendExecute"]
        assert {call.stream for call in convolutions} == {0}  # ONNX Runtime's 1 is the same stream.
        assert flag == "benchmark" or "nondeterministic" not in str(convolutions)
    model = nn.Sequential(cnn(), Lambda(torch.mean))
    step = ortgrad.TrainStep(model, torch.optim.SGD(model.parameters()), kernels="standard")
    with pytest.raises(ortgrad.OrtgradError, match=f"conv1d.*{flag}"):
        step(x.detach())
