"""Streams, devices, memory and settings, as the stand-ins' call log shows them."""

import gc
import os
import subprocess
import sys

import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import ortgrad
from ortgrad import torch_internals
from ortgrad.graph import walk
from ortgrad.optim.step_state import StepState
from ortgrad.runtime import cuda, python_session
from ortgrad.runtime.python_session import CudaSession
from tests.cuda import standins
from tests.cuda.cases import NINE_AXES
from tests.cuda.checks import CUDA, KERNELS, disturbances, given, streams, warm_step, wrap
from tests.eager_check import HALF, Lambda
from tests.mixed_cases import LAYERS, OPERATORS, Autocast, operands

pytestmark = pytest.mark.standins


def mlp(device=CUDA):
    return wrap(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).to(device))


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
    with torch.cuda.stream(torch.cuda.Stream(second)):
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


@pytest.mark.parametrize("kernels", KERNELS)
def test_no_weight_is_written_until_every_gradient_is_queued(kernels, graphs):
    model = nn.Sequential(nn.Linear(80, 80), nn.Tanh(), nn.Linear(80, 80), Lambda(torch.mean))
    optimizer = torch.optim.SGD(model.to(CUDA).parameters())
    ortgrad.TrainStep(model, optimizer, kernels=kernels)(given(3, 80).detach())
    graph = ir.from_proto(onnx.load_from_string(graphs[-1].model)).graph
    products = {node for node in graph if node.op_type in ("Gemm", "MatMul")}
    assert len(products) == 5
    for written in graph.outputs[:-1]:
        assert products <= walk.ancestors([written])


def test_views_at_odd_addresses_are_copied_for_the_kernels(monkeypatch):
    addresses, to_dlpack = [], python_session.to_dlpack

    def odd(x):
        return torch.cat([x.new_zeros(1), x.detach().flatten()])[1:].view(x.shape)

    monkeypatch.setattr(
        python_session, "to_dlpack", lambda x: addresses.append(x.data_ptr()) or to_dlpack(x)
    )
    model, x = nn.Linear(8, 4).to(CUDA), odd(given(3, 8))
    for p in model.parameters():
        p.data = odd(p)
    wrap(model)(x.requires_grad_()).backward(odd(given(3, 4)))
    homes = [p.data_ptr() for p in model.parameters()]
    mean = nn.Sequential(model, Lambda(torch.mean))
    ortgrad.TrainStep(mean, torch.optim.Adam(model.parameters()), kernels="standard")(x.detach())
    assert addresses and not any(address % 16 for address in addresses)
    assert homes == [p.data_ptr() for p in model.parameters()] and all(at % 16 for at in homes)


def test_a_step_s_writes_reach_a_parameter_at_an_odd_address(monkeypatch):
    # No kernel runs on the stand-ins, but a copy of one tensor needs none.
    monkeypatch.setattr(torch_internals, "copy_all", torch_internals._copy_each)
    flat = torch.zeros(9).to(CUDA)
    p = nn.Parameter(flat[1:])
    state = StepState(torch.optim.SGD([p]), [p], fused=True)
    state.before_step()
    assert state.vectors[0].data_ptr() % 16 == 0
    state.vectors[0].copy_(torch.arange(8.0))
    state.after_step(state.next_counts())
    assert flat.cpu().tolist() == [0, *range(8)]


def refusal():
    return pytest.raises(ortgrad.OrtgradError, match="CUDA graph is being captured")


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("way", ["wrapper", "TrainStep"])
def test_a_call_in_a_cuda_graph_is_refused_before_any_work(way, warm):
    model, x = nn.Sequential(nn.Linear(8, 4), Lambda(torch.mean)).to(CUDA), given(3, 8).detach()
    optimizer, side = torch.optim.Adam(model.parameters()), torch.cuda.Stream()
    step = ortgrad.TrainStep(model, optimizer, kernels="standard")
    call = step if way == "TrainStep" else wrap(model, "warn")
    with torch.cuda.stream(side):
        for _ in range(warm):
            call(x)
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side),
        standins.logged() as calls,
        refusal(),
    ):
        call(x)
    assert not standins.launches(calls)
    call(x)
    steps = {int(state["step"]) for state in optimizer.state.values()}
    assert steps == ({1 + warm} if way == "TrainStep" else set())


def test_a_backward_pass_in_a_cuda_graph_is_refused():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        loss = mlp()(given(3, 8)).sum()
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side), refusal():
        loss.backward()


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(3, 2, 1),
        *(
            pytest.param(pool, marks=pytest.mark.slow)
            for pool in (nn.MaxPool3d(2), nn.AdaptiveMaxPool2d(1), nn.AdaptiveAvgPool2d(5))
        ),
    ],
    ids=lambda pool: type(pool).__name__,
)
def test_a_pool_does_not_wait(pool):
    model = wrap(pool)
    for size in (12, 13, 14)[: 3 if isinstance(pool, nn.MaxPool2d) else 1]:
        assert not disturbances(warm_step(model, given(2, 3, size, size)))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "broadcast")) for n in NINE_AXES]
)
def test_nine_axes(name):
    model = wrap(lambda x: tree_leaves(NINE_AXES[name](x))[0])
    assert not disturbances(warm_step(model, given(2, 1, 3, 1, 2, 1, 2, 2, 3)))


def test_a_running_sum_of_any_length_takes_linear_time(graphs):
    model = wrap(lambda x: x.cumsum(1))
    for length in (300, 70_000):
        assert not disturbances(warm_step(model, given(2, length)))
    for graph in (onnx.load_from_string(lowered.model) for lowered in graphs):
        assert [node.op_type for node in graph.graph.node].count("CumSum") > 1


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
