"""With a full disk cache, onnxscript is never imported and the graphs are the same."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import ortgrad
from ortgrad.capture import torchlib
from tests.eager_check import check, rand

PROGRAM = """
import json, sys, torch, ortgrad
from torch import nn
from ortgrad.capture import torchlib, translations

torchlib.adopt(torch.ops.aten.logical_and)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        y = (x @ self.weight.t()).relu().tril(1)
        return torch.where(y != 0, y.tanh(), x).sum()

class Mixed(nn.Module):
    def forward(self, x):
        return torch.logical_and(x > 0, x)

torch.manual_seed(0)
model, x = Model(), torch.randn(3, 4)
loss = ortgrad.ORTModule(model, fallback="never")(x)
results = [loss.item(), torch.autograd.grad(loss, model.weight)[0].tolist()]
# onnxscript refuses operands of two types, so this falls back.
results.append(ortgrad.ORTModule(Mixed())(x).tolist())
results.append(ortgrad.TrainStep(model, torch.optim.SGD(model.parameters(), 0.1))(x).item())
print(json.dumps([[*results, model.weight.tolist()], "onnxscript" in sys.modules]))
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTMODULE_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_a_second_process_never_imports_onnxscript(cache):
    def run():
        done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return *json.loads(done.stdout), set(os.listdir(cache))

    (cold, cold_imports, cold_entries), (warm, warm_imports, warm_entries) = run(), run()
    assert (cold_imports, warm_imports) == (True, False)
    assert warm == cold
    assert warm_entries == cold_entries  # A different graph would have added an entry.


def test_an_entry_serves_only_the_calls_that_translate_alike(cache):
    x, y = rand(3, 3), rand(3, 3)
    check(lambda x: x * (x == x), x)
    check(lambda x, y: x * (x == y), x, y)
    check(lambda x, y: x * (x < y) + y * ((x > 0) < (y > 0)), x, y)
    check(lambda x: x.tril(1) + x.tril(-1), x)
    check(lambda x: x[0].t() + x.t() + x[1].t(), x)


@pytest.mark.parametrize("fault", ["damaged", "stale"])
def test_a_bad_entry_is_rebuilt(cache, monkeypatch, fault):
    def run():
        torch.testing.assert_close(ortgrad.ORTModule(nn.Tanh(), fallback="never")(x), x.tanh())

    x = rand(3)
    run()
    entries = {path: path.read_bytes() for path in cache.iterdir()}
    if fault == "damaged":
        for path, data in entries.items():
            path.write_bytes(data.replace(b'"Tanh"', b'"Sinh"'))
        assert any(path.read_bytes() != data for path, data in entries.items())
    else:
        monkeypatch.setattr(torchlib, "source_digest", lambda: "another release of onnxscript")
    run()
    assert len(list(cache.iterdir())) == len(entries) + (fault == "stale")
    assert not any(b'"Sinh"' in path.read_bytes() for path in cache.iterdir())
