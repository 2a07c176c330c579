"""The rewrites for CUDA, computed by the CPU's kernels. They need no GPU and no stand-ins."""

import math

import onnx
import onnx_ir as ir
import pytest
import torch
from torch.nn import functional as F

from ortgrad.graph import notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import tensor
from ortgrad.passes import half
from ortgrad.passes.legalize import legalize
from ortgrad.runtime.lowered import Lowered
from ortgrad.targets.cpu.target import StandardCpu
from ortgrad.targets.cuda.placement import check_indices, fold_constants
from tests.capture.cases import check_cases
from tests.eager_check import HALF, rand

CPU, FLOAT, INT64 = torch.device("cpu"), ir.DataType.FLOAT, ir.DataType.INT64
CASES = {
    "relu": lambda x: x.relu(),
    "sigmoid": lambda x: (x * 10).sigmoid().log(),
    "products": lambda x: (x @ x.mT, x.mT @ x),
    "integer sums": lambda x: (x.detach().nan_to_num() * 1e3).long().add(2**30).amax(1),
    "large integers": lambda x: (x.detach().nan_to_num(0, 0, 0).long() + 2**60).max(1),
    "means": lambda x: x.mean((0, 2)) / x.shape[1],
    "counts": lambda x: F.embedding(x[0].argmax(1), x[1].T, scale_grad_by_freq=True),
    "sizes alone": lambda x: torch.ones(()) * x.shape[0],
}


def graph_of(build, *given):
    given = [tensor(f"x{i}", *described) for i, described in enumerate(given)]
    graph = ir.Graph(given, (), nodes=(), opset_imports={"": 20}, name="test")
    graph.outputs.append(build(Builder(graph), *given))
    return graph


def run(graph, *tensors):
    return StandardCpu().open(Lowered.of(graph), [CPU] * len(graph.outputs)).run(list(tensors))


@pytest.mark.usefixtures("cuda_detour")
@pytest.mark.parametrize("symbolic", [False, True])
def test_results_are_eager_s(symbolic):
    torch.manual_seed(0)
    plain, poisoned = rand(2, 3, 4) / 2, rand(2, 3, 4) / 2
    poisoned.data[0, 0, 0] = math.nan
    check_cases(CASES, [plain], [poisoned], symbolic=symbolic)


@pytest.mark.usefixtures("cuda_detour")
@pytest.mark.parametrize("dtype", HALF, ids=str)
def test_half_precision_results_are_eager_s(dtype):
    torch.manual_seed(0)
    cases = {"products": CASES["products"], "chain": lambda x: (x * 2 + x * 0.1).relu() / (x + 9)}
    check_cases(cases, [rand(2, 3, 4, dtype=dtype)])


@pytest.mark.parametrize(("factor", "casts"), [(2, 0), (0.1, 2)])
def test_casts_go_only_where_no_bit_changes(factor, casts):
    graph = graph_of(
        lambda op, x: op.cast_like(op.Mul(op.cast(x, FLOAT), factor), x), (ir.DataType.FLOAT16, [3])
    )
    half.narrow(graph, half.ROUNDED_ONCE)
    assert [node.op_type for node in graph].count("Cast") == casts


@pytest.mark.parametrize(("index", "in_range"), [(-4, False), (-3, True), (2, True), (3, False)])
def test_the_check_of_indices(index, in_range):
    graph = graph_of(lambda op, x, i: op.Gather(x, i, axis=1), (FLOAT, [5, 3]), (INT64, [2]))
    check_indices(graph)
    assert notes.CHECKED.of(graph)
    graph.remove(graph.outputs.pop(0).producer())  # On the CPU, Gather itself would fail.
    assert run(graph, torch.ones(5, 3), torch.tensor([0, index]))[0].item() is in_range


@pytest.mark.parametrize("pads", [[1, 0, 2, 3], [0, -1, 0, 2], [-1, 2, -1, -1]])
def test_padding_without_its_kernel(pads):
    graph, x = graph_of(lambda op, x: op.Pad(x, pads, 7), (INT64, [3, 4])), torch.arange(12) + 2**60
    legalize(graph, lambda model: onnx.load_from_string(model).graph.node[0].op_type != "Pad")
    expected = F.pad(x.view(3, 4), [pads[1], pads[3], pads[0], pads[2]], value=7)
    assert "Pad" not in [node.op_type for node in graph]
    assert torch.equal(run(graph, x.view(3, 4))[0], expected)


def test_one_constant_in_two_outputs_is_folded_once():
    graph = graph_of(lambda op: op.Identity(op.Neg(op.const(1, FLOAT))))
    op = Builder(graph)
    graph.outputs.append(op.Identity(op.const(-1, FLOAT)))
    fold_constants(graph)
    assert [y.item() for y in run(graph)] == [-1, -1]
