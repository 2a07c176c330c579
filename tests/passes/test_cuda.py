"""The rewrites for CUDA, computed by the CPU's kernels. They need no GPU and no stand-ins."""

import math

import onnx
import onnx_ir as ir
import pytest
import torch
from torch.nn import functional as F

from ortgrad.graph import notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import scalar, tensor
from ortgrad.passes import half
from ortgrad.passes.legalize import legalize
from ortgrad.passes.lower import lower
from ortgrad.runtime.lowered import Lowered
from ortgrad.targets.cpu.target import StandardCpu
from ortgrad.targets.cuda import opsets, target
from ortgrad.targets.cuda.placement import check_indices, fold_constants
from ortgrad.targets.cuda.rules import RULES
from tests.capture.cases import check_cases
from tests.cuda.cases import NINE_AXES, PINNING
from tests.eager_check import HALF, pair, rand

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


POOLS = {
    "padded": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "dilated": lambda x: F.max_pool2d(x, (2, 3), (1, 2), 1, 2, True, return_indices=True),
    "one tap": lambda x: F.max_pool2d(x, (1, 2), return_indices=True),
    "values alone": lambda x: F.max_pool1d(x.detach()[0], 2),
    "three axes": lambda x: F.max_pool3d(x, 2, 1, return_indices=True),
    "long": lambda x: F.max_pool1d(x.flatten(2), 9, 4, 3, return_indices=True),
}


@pytest.mark.usefixtures("cuda_detour")
@pytest.mark.parametrize("symbolic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_max_pools_pick_what_eager_does(symbolic):
    torch.manual_seed(0)
    special = torch.tensor([math.nan, math.inf, -math.inf, -math.inf, -3e38, 0, 0, 1])
    mixed, lowest = special[torch.randint(8, (2, 3, 6, 7))], torch.full((2, 3, 6, 7), -math.inf)
    calls = [[x.requires_grad_()] for x in (rand(2, 3, 6, 7), mixed, lowest)]
    check_cases(POOLS, *calls, symbolic=symbolic)


@pytest.mark.slow
@pytest.mark.usefixtures("cuda_detour")
@pytest.mark.parametrize("symbolic", [False, True])
def test_rewrites_that_avoid_a_wait_or_a_kernel_limit(symbolic):
    torch.manual_seed(0)
    cases = {
        **PINNING,
        "uneven average": lambda x: F.adaptive_avg_pool2d(x, (2, 3)),
        "scan": lambda x: x.repeat(1, 99, 1).cumsum(1),
        "scan of integers": lambda x: ((x > 0).repeat(1, 1, 99).long() + 2**50).cumsum(2),
        "classifier": lambda x: F.conv1d(x, x[:, :, :2]).flatten(1) @ x.flatten()[:8].view(8, 1),
    }
    check_cases(cases, [rand(2, 3, 5)], symbolic=symbolic)
    check_cases(NINE_AXES, [rand(2, 1, 3, 1, 2, 1, 2, 2, 3)], symbolic=symbolic)


@pytest.mark.usefixtures("cuda_detour")
@pytest.mark.parametrize("symbolic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_forms_for_older_releases(symbolic, monkeypatch):
    monkeypatch.setattr(target, "release", lambda: (1, 22, 0))
    monkeypatch.setattr(opsets, "_default_opset", lambda _: 18)
    torch.manual_seed(0)
    cases = {name: PINNING[name] for name in ("uneven cat", "uneven split")}
    cases["newer operators"] = lambda x: F.gelu(x).amax(1).isinf() + F.pad(x, (1, 0)).amin(1)[:, 1:]
    check_cases(cases, [rand(2, 3, 5)], symbolic=symbolic)


@pytest.mark.parametrize("length", [257, 70_000])
@pytest.mark.parametrize("direction", [{}, {"reverse": 1}, {"exclusive": 1, "reverse": 1}], ids=str)
def test_a_long_cumulative_sum_scans_only_short_axes(length, direction):
    graph = graph_of(lambda op, x: op.CumSum(x, 0, **direction), (INT64, [length]))
    lower(graph, RULES)
    scans = [node.inputs for node in graph if node.op_type == "CumSum"]
    assert max(x.shape[scalar(axis)] for x, axis in scans) <= 256
    x = torch.randint(2**40, (length,), generator=torch.Generator().manual_seed(0))
    sums = x.flip(0).cumsum(0).flip(0) if direction else x.cumsum(0)
    assert torch.equal(run(graph, x)[0], sums - x * direction.get("exclusive", 0))


@pytest.mark.slow
@pytest.mark.usefixtures("cuda_detour")
def test_convolutions_in_bfloat16_are_eager_s():
    torch.manual_seed(0)
    cases = {
        "grouped": lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], 1, (1, 0), (2, 1), groups=2),
        "strided": lambda x, w: F.conv2d(x[:, :2], w, stride=2),
        "transposed": lambda x, w: F.conv_transpose2d(x, w[:4], w[:2, 0, 0, 0], padding=1),
    }
    given = [rand(*shape, dtype=torch.bfloat16) for shape in ((2, 4, 7, 6), (6, 2, 3, 2))]
    check_cases(cases, given)


@pytest.mark.parametrize(("factor", "casts"), [(2, 0), (0.1, 2)])
def test_casts_are_removed_only_if_the_result_is_the_same(factor, casts):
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


@pytest.mark.parametrize(
    ("taken", "index", "in_range"), [(True, 2, True), (True, 3, False), (False, 3, True)]
)
def test_indices_are_checked_in_the_branch_that_is_taken(taken, index, in_range):
    def build(op, x, i, flag):
        then, other = op.subgraph(), op.subgraph()
        branches = then.finish(then.Gather(x, i)), other.finish(other.Slice(x, [0], [1]))
        return op.If(flag, then_branch=branches[0], else_branch=branches[1])

    graph = graph_of(build, (FLOAT, ["n"]), (INT64, [1]), (ir.DataType.BOOL, []))
    check_indices(graph)
    gather = next(n for n in graph.all_nodes() if n.op_type == "Gather")
    gather.replace_input_with(1, Builder(graph).const([0]))  # On the CPU, Gather itself would fail.
    _, flag = run(graph, torch.ones(3), torch.tensor([index]), torch.tensor(taken))
    assert flag.item() is in_range


@pytest.mark.usefixtures("cuda_detour")
def test_a_branch_that_indexes_is_eager_s():
    def lookup(x):
        rows = x[0].detach().argmax(1)
        return torch.cond(x.sum() > 0, lambda: x[1].T[rows].sum(0), lambda: x[1].sum(1))

    check_cases(
        {"cond": lookup}, *([(sign * torch.rand(2, 3, 4)).requires_grad_()] for sign in (1, -1))
    )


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


@pytest.mark.usefixtures("cuda_detour")
def test_a_remainder_by_a_size_is_exact_for_any_integer():
    wrapped, eager = pair(lambda x: x % len(x))
    extremes = torch.tensor([2**63 - 1, -(2**63), 2**53 + 1, -(2**60) - 7, -1, 0, 5, 2**62 + 3])
    for length in (8, 7, 5, 3, 2):
        assert wrapped(extremes[:length]).equal(eager(extremes[:length]))
