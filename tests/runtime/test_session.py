import onnx_ir as ir
import pytest
import torch

from ortgrad.graph.builder import Builder
from ortgrad.graph.values import tensor
from ortgrad.runtime import bridge
from ortgrad.runtime.c_api import Api
from ortgrad.runtime.lowered import Lowered
from ortgrad.runtime.python_session import PythonSession
from ortgrad.targets.cpu.target import StandardCpu

CPU = torch.device("cpu")


@pytest.fixture(params=["C", "Python"], autouse=True)
def _either_interface(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setattr(bridge, "obstacle", lambda: "the test forbids generated code")
    elif bridge.obstacle():
        pytest.skip(bridge.obstacle())


def session(op_type, dtype, size):
    x = tensor("x", dtype, [size])
    graph = ir.Graph([x], (), nodes=(), opset_imports={"": 20}, name="test")
    graph.outputs.append(Builder(graph).emit(op_type, x))
    return StandardCpu().open(Lowered.of(graph), [CPU])


@pytest.mark.parametrize("threads", [1, 3])
def test_it_has_torch_s_threads_and_they_stop_spinning(threads, monkeypatch):
    before, calls, call = torch.get_num_threads(), [], Api.call
    monkeypatch.setattr(Api, "call", lambda *args: calls.append(args) or call(*args))
    torch.set_num_threads(threads)
    try:
        opened = session("Neg", ir.DataType.FLOAT, "n")
    finally:
        torch.set_num_threads(before)
    if isinstance(opened, PythonSession):
        options = opened._opened[None].session_options
        assert options.intra_op_num_threads == threads
        assert options.get_session_config_entry("session.force_spinning_stop") == "1"
    else:  # The C API cannot read options back.
        settings = [(name, *rest) for _, name, _, *rest in calls]
        assert ("SetIntraOpNumThreads", threads) in settings
        assert ("AddSessionConfigEntry", b"session.force_spinning_stop", b"1") in settings


def test_torch_keeps_its_threads_after_a_run():
    before, x = torch.get_num_threads(), torch.randn(500_000)
    expected = -x
    assert torch.equal(session("Neg", ir.DataType.FLOAT, len(x)).run([x])[0], expected)
    assert torch.equal(-x, expected)
    assert torch.get_num_threads() == before


def test_bool_crosses_both_ways():
    (y,) = session("Not", ir.DataType.BOOL, 2).run([torch.tensor([True, False])])
    assert (y.dtype, y.tolist()) == (torch.bool, [False, True])
