import onnx_ir as ir
import pytest
import torch

from ortgrad.graph.builder import Builder
from ortgrad.graph.values import tensor
from ortgrad.runtime.session import Lowered, Session

CPU = torch.device("cpu")


def session(op_type, dtype, size):
    x = tensor("x", dtype, [size])
    graph = ir.Graph([x], (), nodes=(), opset_imports={"": 20}, name="test")
    graph.outputs.append(Builder(graph).emit(op_type, x))
    return Session(Lowered.of(graph), CPU, [CPU])


@pytest.mark.parametrize("threads", [1, 3])
def test_it_has_torch_s_threads_and_they_stop_spinning(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        options = session("Neg", ir.DataType.FLOAT, "n")._opened[None].session_options
    finally:
        torch.set_num_threads(before)
    assert options.intra_op_num_threads == threads
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"


def test_torch_keeps_its_threads_after_a_run():
    before, x = torch.get_num_threads(), torch.randn(500_000)
    expected = -x
    assert torch.equal(session("Neg", ir.DataType.FLOAT, len(x))([x])[0], expected)
    assert torch.equal(-x, expected)
    assert torch.get_num_threads() == before


def test_bool_crosses_both_ways():
    (y,) = session("Not", ir.DataType.BOOL, 2)([torch.tensor([True, False])])
    assert (y.dtype, y.tolist()) == (torch.bool, [False, True])
