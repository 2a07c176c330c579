"""How much a step launches on the stand-ins, beside eager."""

import copy

import pytest
import torch

import ortgrad
from benchmarks import workloads
from tests.cuda import standins
from tests.cuda.checks import disturbances
from tests.cuda.test_steps import prepared

pytestmark = [pytest.mark.standins, pytest.mark.triton]
SHARES = {"gpt": 0.7}  # Of eager's launches. The others may have as many as eager.
QUICK = [("lstm", "float32"), ("gpt", "autocast bfloat16")]
CASES = [
    pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.slow])
    for name in workloads.WORKLOADS
    for case in ((name, "float32"), (name, "autocast bfloat16"))
]


def warm(step):
    for _ in range(3):
        with standins.logged() as calls:
            step()
    return calls


def both_passes(model, batch, context):
    model.zero_grad()
    with context:
        loss = model(*batch)
    loss.backward()


def assert_fewer(name, ours, eager):
    assert not disturbances(ours)
    for counted in (standins.kernels, standins.launches):
        assert len(counted(ours)) <= SHARES.get(name, 1) * len(counted(eager)), counted.__name__


@pytest.mark.parametrize(("name", "precision"), CASES)
def test_the_wrapper(name, precision):
    model, batch, context = prepared(*workloads.WORKLOADS[name](), precision)
    wrapped = ortgrad.ORTModule(model)
    ours, eager = (warm(lambda m=m: both_passes(m, batch, context)) for m in (wrapped, model))
    assert not wrapped.report().fallbacks
    assert_fewer(name, ours, eager)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "precision"), CASES)
def test_a_train_step(name, precision):
    model, batch, context = prepared(*workloads.WORKLOADS[name](), precision)
    twin = copy.deepcopy(model)
    step = ortgrad.TrainStep(model, torch.optim.AdamW(model.parameters()))
    optimizer = torch.optim.AdamW(twin.parameters())

    def ours():
        with context:
            step(*batch)

    def eager():
        both_passes(twin, batch, context)
        optimizer.step()

    assert_fewer(name, warm(ours), warm(eager))
