"""Memory on the device, and pinned memory on the host, as the stand-ins count them."""

import gc

import pytest
import torch
from torch import nn

import ortgrad
from ortgrad.runtime import cuda_memory
from tests.cuda import standins
from tests.cuda.cases import PINNING
from tests.cuda.checks import CUDA, KERNELS, disturbances, given, warm_step, wrap
from tests.eager_check import Lambda

pytestmark = pytest.mark.standins
MIB = 2**20


def settled():
    gc.collect()
    torch.cuda.empty_cache()
    return standins.memory().device


@pytest.fixture(autouse=True)
def _new_stream():
    """PyTorch keeps blocks by stream, so none that another test has left will serve."""
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


@pytest.fixture(params=["PyTorch's allocator", "its own arena"])
def _either_allocator(request, monkeypatch):
    if request.param == "its own arena":
        monkeypatch.setattr(cuda_memory, "uses_pytorch_allocator", lambda _: False)


def test_results_and_saved_values_are_in_pytorch_s_memory():
    model = wrap(lambda x: (x + 1).sin().sum(1))
    for rows in (256, 512, 768):  # The second call makes the size symbolic.
        model(x := given(rows, 1024))
        before = torch.cuda.memory_allocated()
        y = model(x)
        assert torch.cuda.memory_allocated() - before >= rows // 256 * MIB
        y.backward(torch.ones_like(y))
        del y
        assert torch.cuda.memory_allocated() - before == x.grad.nbytes


@pytest.mark.usefixtures("_either_allocator")
def test_temporaries_take_no_more_than_their_size_and_go_with_the_model():
    x = torch.empty(2**26, device=CUDA)  # 256 MiB.
    model, before = wrap(lambda x: (x.sin() * x.cos()).sum()), settled()
    model(x)
    assert 768 * MIB <= standins.memory().device - before < 776 * MIB
    del model
    assert settled() <= before


def test_models_and_eager_share_their_scratch_memory():
    x, first, second = given(4096, 4096).detach(), wrap(torch.exp), wrap(lambda x: x.sin().sum())
    second(x)
    settled()
    first(x)
    with standins.logged() as calls:
        second(x)
        x.cos()
    assert not [call for call in calls if call.name == "cudaMalloc" and call.size > 4 * MIB]


@pytest.mark.usefixtures("_either_allocator")
def test_a_run_that_finds_no_memory_takes_pytorch_s_spare_blocks():
    model = wrap(lambda x: x.exp().sum())
    for rows in (2, 3):
        model(given(rows, 4096).detach())
    x = given(4096, 4096).detach()
    settled()
    torch.empty(2**23, device=CUDA)  # Leaves a cached block that is too small to reuse.
    with standins.no_memory_until_a_free(), standins.logged() as calls:
        model(x)
    assert "cudaFree" in {call.name for call in calls}


def test_a_step_that_finds_no_memory_says_so_and_leaves_no_trace():
    model = nn.Sequential(nn.Linear(4, 4096), Lambda(torch.mean)).to(CUDA)
    optimizer = torch.optim.Adam(model.parameters())
    step = ortgrad.TrainStep(model, optimizer, kernels="standard")
    for rows in (2, 3):
        step(given(rows, 4).detach())
    x = given(4096, 4).detach()
    settled()
    with standins.no_memory_until_a_free(), pytest.raises(RuntimeError, match="out of memory"):
        step(x)
    assert {int(state["step"]) for state in optimizer.state.values()} == {2}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "vectors")) for n in PINNING]
)
def test_no_kernel_takes_pinned_memory(name):
    model = wrap(PINNING[name])
    for shape in [(2, 3, 5), (3, 4, 6)]:
        assert not disturbances(warm_step(model, given(*shape)))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("layers", "width", "steps"),
    [
        (17, 8, 20),
        pytest.param(60, 32, 2000, marks=pytest.mark.slow),
        pytest.param(2, 900, 2000, marks=pytest.mark.slow),
    ],
)
def test_a_train_step_neither_waits_nor_grows(layers, width, steps, kernels):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)), Lambda(torch.mean))
    step = ortgrad.TrainStep(model, torch.optim.SGD(model.to(CUDA).parameters()), kernels=kernels)
    x = given(4, width).detach()
    for _ in range(3):
        step(x)
    before = standins.memory()
    for _ in range(steps):
        with standins.logged() as calls:
            step(x)
        assert not disturbances(calls)
    assert standins.memory() == before


def test_a_graph_that_waits_anyway_frees_its_pinned_memory():
    def branching(x):
        return torch.cond(x.sum() < 9, *[lambda x: x[0].t() @ x] * 2, [x])

    calls = warm_step(wrap(branching), given(2, 3, 5))
    assert any(call.detail == "pinned" for call in calls)
    assert "cudaLaunchHostFunc" in {call.name for call in calls}
