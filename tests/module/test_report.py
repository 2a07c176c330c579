"""The report, the profile and the progress line."""

import copy
import io
import json
import sys
import threading

import pytest
import torch
from torch import nn

import ortgrad
from ortgrad.engine import progress
from ortgrad.runtime import bridge
from tests.eager_check import Lambda, compare, rand


def net():
    head = nn.Sequential(nn.Linear(200, 2))
    return nn.Sequential(nn.Linear(4, 200), nn.Tanh(), head)


def test_graphs_nodes_and_saved_bytes():
    model = ortgrad.ORTModule(net(), fallback="never")
    assert "Nothing is compiled yet" in str(model.report())
    model(torch.randn(100, 4))
    (graph,) = model.report().graphs
    assert (graph.pieces, graph.forward["Tanh"], graph.reason) == (1, 1, "")
    assert "Tanh" not in graph.backward and sum(graph.backward.values()) >= 3
    assert graph.saved_bytes == 4 * (100 * 4 + 100 * 200)  # The input, and Tanh's result.
    assert graph.compile_seconds > 0
    assert "79.7 KiB" in str(model.report()) and "<table>" in model.report()._repr_html_()


def test_each_recompilation_has_its_reason():
    # After a checkpoint in any test, Dynamo would compare with its oldest graph, not its latest.
    torch._C._dynamo.eval_frame._set_lru_cache(True)
    model = ortgrad.ORTModule(nn.Sequential(nn.Dropout(), nn.LeakyReLU()), fallback="never")
    model(rand(3, 4))
    model(rand(5, 4))
    model.eval()(rand(5, 4))
    with torch.no_grad():
        model(rand(5, 4))
    _, size, mode, grad = (graph.reason for graph in model.report().graphs)
    assert "expected 3, actual 5" in size
    assert "module.0.training == True" in mode
    assert "grad_mode" in grad
    assert model.report().graphs[-1].saved_bytes == 0


@pytest.mark.parametrize("kernels", ["generated", "standard"])
def test_a_profile_by_operator_and_submodule(kernels, tmp_path, capfd):
    eager = copy.deepcopy(module := net())
    model = ortgrad.ORTModule(module, fallback="never", kernels=kernels)
    x, trace = torch.randn(100, 4), tmp_path / "step.json"
    profile = model.report(profile=lambda: model(x).sum().backward(), trace=trace).profile
    # Tanh and its gradient are epilogues of products, to which their time is charged.
    fused = kernels == "generated" and not bridge.obstacle()
    assert profile.operators.keys() == ({"linear"} if fused else {"linear", "tanh"})
    assert profile.modules.keys() == ({"0", "2.0"} if fused else {"0", "1", "2.0"})
    assert ("Product" if fused else "Tanh") in profile.kernels and "sum" in profile.pytorch
    assert not {"addmm", "linear", "tanh"} & profile.pytorch.keys()
    assert "2.0" in str(profile) and capfd.readouterr() == ("", "")
    events = json.loads(trace.read_text())["traceEvents"]
    for kind in ("forward", "backward"):
        (span,) = (e for e in events if e["name"].startswith(f"ONNX Runtime {kind}"))
        ran = [e for e in events if e.get("cat") == kind]
        nodes = getattr(model.report().graphs[0], kind).keys()
        assert {e["name"] for e in ran} >= ({"Product"} if fused else nodes)
        assert all(span["ts"] <= e["ts"] <= span["ts"] + span["dur"] for e in ran)
    compare(model, eager, x)


@pytest.mark.usefixtures("standard_kernels")  # Generated kernels have the loop inside.
def test_a_loop_s_body_is_counted_once():
    model, x = ortgrad.ORTModule(nn.GRU(4, 8), fallback="never"), rand(50, 2, 4)
    profile = model.report(profile=lambda: model(x)[0].sum().backward()).profile
    assert {"Scan", "Gemm"} <= profile.kernels.keys()
    assert 0 < sum(map(sum, profile.kernels.values())) <= profile.seconds


def test_a_profile_that_cannot_be_had(tmp_path):
    model, x = ortgrad.ORTModule(Lambda(torch.sin)), rand(3)
    with pytest.raises(TypeError, match="function that takes one step"):
        model.report(trace=tmp_path / "step.json")
    with pytest.raises(ortgrad.OrtgradError, match="ran none of this model"):
        model.report(profile=x.sin)
    with pytest.raises(ortgrad.OrtgradError, match="Cannot write the trace"):
        model.report(profile=lambda: model(x), trace=tmp_path)
    assert not list(tmp_path.iterdir())


class Screen(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.isatty, self.written = lambda: terminal, threading.Event()

    def write(self, text):
        self.written.set()
        return super().write(text)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(monkeypatch, terminal):
    monkeypatch.setattr(sys, "stderr", screen := Screen(terminal))
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setenv("TERM", "xterm")
    with progress.showing("waiting"):
        screen.written.wait(60 * terminal)
        ortgrad.ORTModule(net())(rand(3, 4))
    shown = screen.getvalue()
    assert ("ortgrad: waiting" in shown and shown.endswith("\x1b[K")) if terminal else not shown
