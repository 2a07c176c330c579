"""Debugging options, environment variables and the cache."""

import onnx
import pytest
import torch
from torch import nn

import ortgrad
import ortgrad.gradients
from ortgrad import DebugOptions, LogLevel, store
from ortgrad.autodiff import registry
from ortgrad.targets.devices import DeviceTarget
from tests.eager_check import Lambda, check, compare, pair, rand


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


@pytest.mark.parametrize("by_environment", [False, True])
def test_graphs_are_saved(tmp_path, monkeypatch, by_environment):
    if by_environment:
        monkeypatch.setenv("ORTMODULE_SAVE_ONNX_PATH", str(tmp_path))
    options = DebugOptions(LogLevel.WARNING, True, "net", "" if by_environment else tmp_path)
    ortgrad.ORTModule(net(), options)(rand(3, 4))
    kinds = ["backward", "backward_optimized", "forward", "forward_optimized"]
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"net_{k}.onnx" for k in kinds]
    for kind in ("forward", "backward"):
        onnx.checker.check_model(tmp_path / f"net_{kind}.onnx", full_check=True)
        assert onnx.load(tmp_path / f"net_{kind}_optimized.onnx").graph.node


def test_weights_stay_out_of_the_graphs(tmp_path):
    options = DebugOptions(save_onnx=True, onnx_prefix="wide", save_path=tmp_path)
    ortgrad.ORTModule(nn.Linear(1000, 1000), options)(rand(3, 1000))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 10_000


def test_logging(capsys, monkeypatch):
    ortgrad.ORTModule(net())(rand(3, 4))
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("ORTMODULE_LOG_LEVEL", "INFO")
    ortgrad.ORTModule(net())(rand(3, 4))
    assert "compiled a graph" in capsys.readouterr().err


def test_bad_options(monkeypatch):
    with pytest.raises(ValueError, match="onnx_prefix"):
        DebugOptions(save_onnx=True)
    monkeypatch.setenv("ORTMODULE_LOG_LEVEL", "LOUD")
    with pytest.raises(ValueError, match="ORTMODULE_LOG_LEVEL"):
        DebugOptions()


def test_the_environment_can_disable_the_fallback(monkeypatch):
    monkeypatch.setenv("ORTMODULE_FALLBACK_POLICY", "FALLBACK_DISABLE")
    with pytest.raises(ortgrad.UnsupportedError, match="svd"):
        ortgrad.ORTModule(Lambda(torch.linalg.svdvals))(rand(3, 3))


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Turn the cache on, and list the graphs that are built rather than found."""
    monkeypatch.setenv("ORTMODULE_CACHE_DIR", str(tmp_path / "cache"))
    built, compile = [], DeviceTarget.compile

    def recording(target, graph, role, after):
        built.append(role)
        return compile(target, graph, role, after)

    monkeypatch.setattr(DeviceTarget, "compile", recording)
    return built


def test_the_cache_serves_the_same_graph_only(builds):
    check(net(), rand(3, 4))
    check(net(), rand(3, 4))
    assert builds == ["forward", "backward"]
    for scale in (2, 3):
        check(lambda x, scale=scale: x.sin() * scale, rand(3))
    assert len(builds) == 6


def test_a_cached_forward_fits_a_new_backward(builds):
    def function(x):
        return x.exp().sin(), (x.cos() * x).tanh() * 2

    check(function, rand(3))
    x = rand(3)
    ours, theirs = (torch.autograd.grad(model(x)[1].sum(), x) for model in pair(function))
    torch.testing.assert_close(ours, theirs)
    assert builds == ["forward", "backward", "backward"]


def test_a_damaged_or_unwritable_cache_costs_a_rebuild(builds, tmp_path, monkeypatch):
    check(net(), rand(3, 4))
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    check(net(), rand(3, 4))
    (tmp_path / "file").touch()
    monkeypatch.setenv("ORTMODULE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    compare(*pair(net()), rand(3, 4))
    assert len(builds) == 6


def test_the_cache_is_bounded(builds, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "LIMIT_BYTES", 4000)
    for rows in range(2, 6):
        check(net(), rand(rows, 4))
    assert 0 < sum(entry.stat().st_size for entry in (tmp_path / "cache").iterdir()) <= 4000


def test_a_user_s_template_bypasses_the_cache(builds, monkeypatch):
    check(torch.floor, rand(3))
    monkeypatch.setitem(registry._templates, ("", "Floor"), {1: lambda op, node, dy: dy})
    x = rand(3)
    pair(torch.floor)[0](x).sum().backward()
    assert x.grad.all()
