"""Which kernels a model runs on, and what its report says of them."""

import copy
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest
import torch
from torch import nn

import ortgrad
from ortgrad.kernels.codegen import processor
from ortgrad.runtime import bridge, c_api


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 9)

    def forward(self, x):
        return self.linear(x).tanh().square().mean()


def reports(**options):
    """Return the reports of a wrapper and a TrainStep, after comparing each with eager."""
    torch.manual_seed(0)
    eager, x = Model(), torch.randn(7, 6)
    wrapper = ortgrad.ORTModule(copy.deepcopy(eager), fallback="never", **options)
    trained = copy.deepcopy(eager)
    step = ortgrad.TrainStep(trained, torch.optim.AdamW(trained.parameters()), **options)
    losses = eager(x), wrapper(x), step(x)
    torch.autograd.backward(losses[:2])
    torch.optim.AdamW(eager.parameters()).step()
    torch.testing.assert_close(losses[1:], losses[:1] * 2)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (wrapper, eager)))
    torch.testing.assert_close(trained.state_dict(), eager.state_dict())
    return wrapper.report(), step.report()


def assert_standard(found, reason):
    for report in found:
        assert not report.graphs[0].kernels
        assert ("standard kernels" in str(report)) == bool(reason)
        assert reason in str(report)


def test_the_report_lists_the_nodes_that_each_kernel_took():
    wrapper, step = reports()
    first, *others = wrapper.graphs[0].kernels
    assert (first.graph, first.kind, first.nodes[:2]) == ("forward", "Product", ("Gemm", "Tanh"))
    assert first.operators[:2] == ("linear", "tanh") and __file__ in first.source
    assert any(k.graph == "backward" and "TanhGrad" in k.nodes for k in others)
    assert ("step", "Update") in {(k.graph, k.kind) for k in step.graphs[0].kernels}
    assert " ".join(first.nodes) in str(wrapper)


def test_standard_kernels_can_be_chosen():
    assert_standard(reports(kernels="standard"), "")


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match='"generated" or "standard"'):
        ortgrad.ORTModule(Model(), kernels="fast")


def forbid():
    raise PermissionError


@pytest.mark.parametrize(
    ("owner", "name", "stand_in", "reason"),
    [
        (c_api, "library_path", lambda: None, "has no C library"),
        (llvm, "check_jit_execution", forbid, "forbids executable memory"),
        (processor, "host_variants", tuple, "neither AVX2 nor NEON"),
    ],
    ids=["library", "memory", "processor"],
)
def test_an_obstacle_leaves_standard_kernels(monkeypatch, owner, name, stand_in, reason):
    monkeypatch.setattr(owner, name, stand_in)
    monkeypatch.setattr(bridge, "obstacle", bridge.obstacle.__wrapped__)
    assert_standard(reports(), reason)


FORBIDDING = """
import ctypes, sys
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
    sys.exit(77)
from tests.kernels.test_choice import assert_standard, reports
assert_standard(reports(), "forbids executable memory")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's prctl")
def test_a_process_that_really_forbids_executable_memory():
    command, root = [sys.executable, "-c", FORBIDDING], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("needs PR_SET_MDWE, from Linux 6.3")
    assert done.returncode == 0, done.stderr
