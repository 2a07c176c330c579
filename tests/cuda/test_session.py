"""Streams, devices, memory and settings, as the stand-ins' call log shows them."""

import gc
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import ortgrad
from ortgrad.runtime import cuda
from ortgrad.runtime.python_session import CudaSession
from tests.cuda import standins
from tests.cuda.checks import CUDA, disturbances, streams
from tests.eager_check import HALF, Lambda
from tests.mixed_cases import LAYERS, OPERATORS, Autocast, operands

pytestmark = pytest.mark.standins


def wrap(model, fallback="never"):
    model = model if isinstance(model, nn.Module) else Lambda(model)
    return ortgrad.ORTModule(model, fallback=fallback)


def mlp(device=CUDA):
    return wrap(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).to(device))


def given(*shape, device=CUDA, dtype=torch.float32):
    return torch.ones(shape).to(device, dtype).requires_grad_()


def warm_step(model, *args):
    for _ in range(3):
        with standins.logged() as calls:
            model(*args).sum().backward()
    return calls


@pytest.fixture
def options(monkeypatch):
    """The provider's own account of its options, for each session that opens."""
    seen, load = [], CudaSession._load

    def recording(*args):
        session = load(*args)
        seen.append(session.get_provider_options()["CUDAExecutionProvider"])
        return session

    monkeypatch.setattr(CudaSession, "_load", recording)
    return seen


def test_both_passes_follow_the_current_stream():
    model, side = mlp(), torch.cuda.Stream()
    for stream in (torch.cuda.default_stream(), side, torch.cuda.default_stream()):
        with torch.cuda.stream(stream):
            calls = warm_step(model, given(3, 8))
        assert streams(calls) == {(0, stream.cuda_stream)}
        assert not disturbances(calls)


def test_backward_keeps_the_stream_of_its_forward():
    model, side, x = mlp(), torch.cuda.Stream(), given(3, 8)
    with torch.cuda.stream(side):
        loss = model(x).sum()
    with standins.logged() as calls:
        loss.backward()
    assert streams(call for call in calls if "gemm" in call.name) == {(0, side.cuda_stream)}


def test_it_runs_on_the_tensors_device_and_leaves_the_current_one():
    second = torch.device("cuda", 1)
    model, x = mlp(second), given(3, 8, device=second)
    with standins.logged() as calls:
        warm_step(model, x)
    assert streams(warm_step(model, x)) == {(1, 0)}
    assert {call.device for call in calls if call.name == "cudaMalloc"} <= {1}
    assert (torch.cuda.current_device(), x.grad.device) == (0, second)
    with torch.cuda.stream(torch.cuda.Stream(second)):  # Its sessions have arenas of their own.
        warm_step(model, x)
    del model
    gc.collect()
    assert torch.cuda.current_device() == 0


def test_pytorch_moves_tensors_between_devices(options):
    def spread(x, other):
        first, second = (x @ x).to("cuda:1"), other.exp()
        return (first @ second).cpu().tanh()

    x, other = given(4, 4), given(4, 4, device="cuda:1")
    calls = warm_step(wrap(spread), x, other)
    assert {call.device for call in calls if "gemm" in call.name} == {0, 1}
    assert {found["device_id"] for found in options} == {"0", "1"}
    assert (x.grad.device, other.grad.device) == (x.device, other.device)


def test_results_and_saved_values_are_in_pytorch_s_memory():
    model, megabyte = wrap(lambda x: (x + 1).sin().sum(1)), 2**20
    for rows in (256, 512, 768):  # From the second, the size is symbolic.
        x = given(rows, 1024)
        before = torch.cuda.memory_allocated()
        y = model(x)
        assert torch.cuda.memory_allocated() - before >= rows // 256 * megabyte
        y.backward(torch.ones_like(y))
        del y
        assert torch.cuda.memory_allocated() - before == x.grad.nbytes


def test_models_share_their_scratch_memory():
    x = given(4096, 4096).detach()
    wrap(lambda x: x.exp().sum())(x)
    with standins.logged() as calls:
        wrap(lambda x: x.sin().sum())(x)
    assert "cudaMalloc" not in {call.name for call in calls}
    assert not cuda.shares_arena(CUDA, torch.cuda.Stream().cuda_stream)


def test_a_run_that_finds_no_memory_takes_pytorch_s_spare_blocks():
    with torch.cuda.stream(torch.cuda.Stream()):  # Its arena is new, and so must grow.
        model = wrap(lambda x: x.exp().sum())
        for rows in (2, 3):
            model(given(rows, 4096).detach())
        x = given(4096, 4096).detach()
        torch.empty(2**26, device=CUDA)
        reserved = torch.cuda.memory_reserved()
        standins.refuse_allocations_until_a_free()
        model(x)
    assert torch.cuda.memory_reserved() < reserved


@pytest.mark.parametrize(
    ("layers", "matmul", "conv", "expected"),
    [
        ("matmul", "ieee", "tf32", "0"),
        ("matmul", "tf32", "ieee", "1"),
        ("conv", "ieee", "tf32", "1"),
        ("conv", "tf32", "ieee", "0"),
        ("conv matmul", "ieee", "tf32", "0"),
    ],
)
def test_tf32_follows_pytorch(layers, matmul, conv, expected, options, precision):
    precision(torch.backends.cuda.matmul, matmul)
    precision(torch.backends.cudnn.conv, conv)
    kinds = {"conv": nn.Conv1d(2, 2, 1), "matmul": nn.Linear(3, 3)}
    warm_step(wrap(nn.Sequential(*map(kinds.get, layers.split())).to(CUDA)), given(2, 2, 3))
    assert {found["use_tf32"] for found in options} == {expected}


def test_the_algorithm_search_follows_pytorch_from_call_to_call(options, monkeypatch):
    model = wrap(nn.Conv1d(2, 2, 1).to(CUDA))
    for benchmark, search in ((False, "HEURISTIC"), (True, "EXHAUSTIVE")):
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
        options.clear()
        warm_step(model, given(2, 2, 3))
        assert [found["cudnn_conv_algo_search"] for found in options] == [search] * 2


def test_a_sum_in_no_fixed_order_is_refused_when_pytorch_is_deterministic():
    model, tokens = wrap(nn.Embedding(5, 3).to(CUDA)), torch.tensor([1, 1]).to(CUDA)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(ortgrad.OrtgradError, match=r"embedding.*no deterministic kernel"):
            model(tokens)
    finally:
        torch.use_deterministic_algorithms(False)


def test_sizes_and_numbers_meet_tensors_without_a_wait():
    model = wrap(lambda x, scale: (x / x.shape[0]).reshape(-1, x.shape[0]).mean(0) * scale)
    for rows, scale in ((3, 0.5), (4, 1.5), (5, 2.5)):
        assert not disturbances(warm_step(model, given(rows, 6), scale))


def test_indices_are_asserted_on_the_device(monkeypatch):
    flags = []
    monkeypatch.setattr(cuda, "assert_indices", flags.append)
    wrap(F.embedding)(torch.tensor([1, 9]).to(CUDA), given(5, 3)).sum().backward()
    assert [(flag.device, flag.dtype) for flag in flags] == [(CUDA, torch.bool)]


@pytest.mark.parametrize(
    ("dtype", "length", "stays"),
    [(torch.float32, 64, False), (torch.float32, 512, True), (torch.float16, 64, True)],
)
def test_fused_attention_stays_in_pytorch_and_the_report_says_so(dtype, length, stays):
    model = wrap(lambda x: F.scaled_dot_product_attention(x * 2, x, x).tanh(), "warn")
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):  # The others need a real GPU.
        warm_step(model, given(1, 2, length, 8, dtype=dtype))
    assert ("fused kernel" in str(model.report())) == stays


def test_a_train_step_only_queues_work():
    model = nn.Sequential(nn.Linear(8, 4), Lambda(torch.mean)).to(CUDA)
    step, x = ortgrad.TrainStep(model, torch.optim.AdamW(model.parameters())), given(3, 8).detach()
    for _ in range(3):
        with standins.logged() as calls:
            step(x)
    assert not disturbances(calls)
    assert streams(calls) == {(0, 0)}


NEED_A_GPU = {"product"}  # Eager compiles its kernel at the first call.


def types_of(model, args):
    args = [x.detach().to(CUDA).requires_grad_() for x in args]
    outputs = tree_leaves(model(*args))
    return [y.dtype for y in outputs]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize(
    "name", [*sorted(OPERATORS.keys() - NEED_A_GPU), *(f"the {name} layer" for name in LAYERS)]
)
def test_types_under_cuda_s_autocast_are_eager_s(name, dtype):
    if name in OPERATORS:
        model, calls = Lambda(OPERATORS[name]), [operands(torch.float32), operands(dtype)]
    else:
        layer, shape = LAYERS[name.split()[1]]()
        model, calls = layer.to(CUDA), [[torch.ones(shape)]]
    wrapped = wrap(model)
    for args in calls:
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            assert types_of(Autocast(wrapped, dtype), args) == types_of(
                Autocast(model, dtype), args
            )


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["cudnnSetPoolingNdDescriptor", "cudaMallocHost"])
def test_a_library_that_fails_to_load_is_an_error_with_its_remedy(missing, tmp_path):
    standins.build(tmp_path, without=missing)
    code = "import torch, ortgrad; ortgrad.ORTModule(torch.nn.Tanh())(torch.ones(2).cuda())"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    last = run.stderr.strip().rpartition("OrtgradError: ")[2]
    assert run.returncode == 1
    assert last.startswith("ONNX Runtime could not start its CUDAExecutionProvider")
    assert "pip install 'onnxruntime-gpu[cuda,cudnn]'" in last
