"""Forks, interrupts and telemetry."""

import copy
import itertools
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import ortgrad
from ortgrad.runtime import bridge
from tests.eager_check import Lambda, assert_same

FORK = """
import gc, os, sys, torch, ortgrad
from ortgrad.runtime import bridge
from torch.utils.data import DataLoader

def trained(model):
    model(x).sum().backward()
    return model

class Data(torch.utils.data.Dataset):
    def __len__(self): return 1
    def __getitem__(self, i):
        gc.collect(), gc.collect()
        return kept(x).detach()

torch.set_num_threads(2)
gc.disable()
x = torch.randn(256, 512)
for obstacle in (bridge.obstacle, lambda: "it is turned off"):
    bridge.obstacle = obstacle
    kept, dropped = (trained(ortgrad.ORTModule(torch.nn.Linear(512, 512))) for _ in range(2))
    del dropped
    loader = DataLoader(Data(), num_workers=1, timeout=120, multiprocessing_context="fork")
    torch.testing.assert_close(next(iter(loader))[0], kept(x))
"""

TELEMETRY = """
import os, sys, torch, ortgrad
from ortgrad.runtime import c_api

seen, start = [], c_api.Api.__init__
def watched(*args):
    seen.append(os.environ.pop("ORT_DISABLE_TELEMETRY"))
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    start(*args)
c_api.Api.__init__ = watched
del os.environ["ORT_DISABLE_TELEMETRY"]
sys.modules["onnxruntime.capi"] = None  # The Python module would start its own telemetry.
model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.MaxPool2d(2))
ortgrad.ORTModule(model, fallback="never")(torch.ones(1, 1, 6, 6)).sum().backward()
assert seen == ["1"] and "ORT_DISABLE_TELEMETRY" not in os.environ
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_worker_frees_one_wrapper_and_calls_another():
    subprocess.run([sys.executable, "-c", FORK], check=True, timeout=300)


def test_the_wrapper_starts_no_telemetry_and_leaves_the_application_s_setting():
    if bridge.obstacle():
        pytest.skip(bridge.obstacle())
    subprocess.run([sys.executable, "-c", TELEMETRY], check=True, timeout=300)


def interrupted(function, position):
    """Raise KeyboardInterrupt at the line of ours with this number, if the call gets that far."""
    lines, folder = itertools.count(), os.path.dirname(ortgrad.__file__)

    def trace(frame, event, _):
        if event in ("line", "return") and next(lines) == position:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(folder) else None

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    assert next(lines) <= position, "the interrupt was swallowed"
    return False


@pytest.mark.parametrize("session", ["C", "Python"])
def test_an_interrupted_step_is_whole_or_not_taken(session, monkeypatch):
    if session == "Python":
        monkeypatch.setattr(bridge, "obstacle", lambda: "it is turned off")
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), Lambda(lambda y: y.sin().sum())
    )
    twin, x = copy.deepcopy(net), torch.randn(5, 4)
    optimizers = [torch.optim.Adam(m.parameters(), lr=1e-4) for m in (net, twin)]
    step, reference = (
        ortgrad.TrainStep(*both) for both in zip((net, twin), optimizers, strict=True)
    )
    step(x), reference(x)
    outcomes = set()
    for position in itertools.count():
        before = net[0].weight.detach().clone()
        if not interrupted(lambda: step(x), position):
            break
        outcomes.add(taken := not torch.equal(before, net[0].weight))
        if taken:
            reference(x)
        assert_same(*(dict(m.state_dict()) for m in (net, twin)))
        assert_same(*(optimizer.state_dict()["state"] for optimizer in optimizers))
    assert outcomes == {False, True}
