"""Models on a real GPU, against eager on the same GPU."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from benchmarks.workloads import WORKLOADS
from tests.cuda import library_cases
from tests.cuda.checks import CUDA
from tests.eager_check import HALF, Lambda, assert_same, assert_same_step, pair, step
from tests.mixed_cases import LAYERS, OPERATORS, Autocast, operands

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _seeded_and_without_tf32(precision):
    torch.manual_seed(0)
    for kind in (torch.backends.cudnn.conv, torch.backends.cudnn.rnn):
        precision(kind, "ieee")


def check(model, args, dtype=None, fallback="never"):
    args = [x.detach().to(CUDA).requires_grad_(x.is_floating_point()) for x in args]
    both = [Autocast(m, dtype, dtype is not None) for m in pair(model.to(CUDA), fallback)]
    assert_same_step(*both, args, precision=dtype)


@pytest.mark.parametrize("dtype", [None, *HALF], ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_operators(name, dtype):
    check(Lambda(OPERATORS[name]), operands(dtype or torch.float32), dtype)


@pytest.mark.parametrize("fallback", ["never", "warn"])
@pytest.mark.parametrize("dtype", [None, *HALF], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, dtype, fallback):
    layer, shape = LAYERS[name]()
    check(layer, [torch.randn(shape)], dtype, fallback)


@pytest.mark.filterwarnings("error:The library call")
@pytest.mark.parametrize("dtype", [None, *HALF], ids=str)
@pytest.mark.parametrize(
    "name", library_cases.CONVOLUTIONS | library_cases.ATTENTION | library_cases.RECURRENT
)
def test_layers_in_library_calls(name, dtype):
    check(library_cases.CASES[name].model(), library_cases.CASES[name].inputs(), dtype)


@pytest.mark.filterwarnings("error:The library call")
@pytest.mark.parametrize("name", library_cases.OTHERS | library_cases.WAITING)
def test_other_library_calls(name):
    check(library_cases.CASES[name].model(), library_cases.CASES[name].inputs())


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(name):
    """In norm, as rounding moves a few of so many units across ReLU's kink."""
    model, batch = WORKLOADS[name]()
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0
    batch = [x.to(CUDA) for x in batch]
    found, wanted = (step(m, batch, {})["gradients"].values() for m in pair(model.to(CUDA)))
    found, wanted = (torch.cat([d.flatten() for d in ds]) for ds in (found, wanted))
    assert (found - wanted).norm() <= 1e-2 * wanted.norm()


@pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
def test_a_run_waits_for_earlier_work_and_later_work_for_it(side):
    wrapped, eager = pair(nn.Sequential(nn.Linear(512, 512), nn.Tanh()).to(CUDA))
    with torch.cuda.stream(torch.cuda.Stream() if side else None):
        torch.cuda.synchronize()
        for _ in range(5):
            x = torch.zeros(4096, 512, device=CUDA)
            torch.cuda._sleep(10**8)  # A run on another stream would read the zeros.
            x.normal_().requires_grad_()
            assert_same(step(wrapped, [x], {}), step(eager, [x], {}))


def test_an_index_out_of_range_is_an_error():
    """In a process of its own, which a failed assertion on the device leaves unusable."""
    code = (
        "import torch, ortgrad; table = ortgrad.ORTModule(torch.nn.Embedding(3, 2).cuda());"
        "print(table(torch.tensor([3]).cuda()))"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode
    assert "device-side assert" in run.stderr
