"""Triton kernels in whole models: their trial, their launch, and what happens without them."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ortgrad
import ortgrad.capture.associative_scan
from ortgrad.capture.seeds import next_seed
from ortgrad.kernels.codegen import pointwise
from ortgrad.kernels.triton import compiler
from ortgrad.runtime.gpu import Gpu
from ortgrad.targets import choice
from ortgrad.targets.cuda import trials
from tests.cuda import standins
from tests.cuda.checks import CUDA, disturbances, given, streams, warm_step, wrap
from tests.cuda.interpreter import InterpretedGpu, InterpretedKernels
from tests.eager_check import Lambda, assert_same, assert_same_step, pair

pytestmark = pytest.mark.triton
really_compile = Gpu.compile


@pytest.fixture
def gpu(monkeypatch):
    """Every model on the CPU runs on this, and no kernel has been tried yet."""
    gpu = InterpretedGpu()
    monkeypatch.setattr(choice, "GeneratedCpu", lambda _: InterpretedKernels(gpu))
    monkeypatch.setattr(trials, "_verdicts", {})
    if standins.are_loaded():
        monkeypatch.setattr(trials.Trials, "_verdict", really_try)
    return gpu


really_try = trials.Trials._verdict


def kinds(model):
    return [kernel.kind for graph in model.report().graphs for kernel in graph.kernels]


def block():
    return nn.Sequential(nn.Linear(6, 20), nn.GELU(), nn.LayerNorm(20), nn.Linear(20, 3))


def test_a_model_equals_eager_at_three_shapes(gpu):
    wrapped, eager = pair(block())
    for rows in (4, 7, 33):
        assert_same_step(wrapped, eager, [torch.randn(rows, 6, requires_grad=True)])
    assert "Reduction" in kinds(wrapped)


@pytest.mark.parametrize("shape", [(3, 2, 70_000), (4, 2, 9000), (3, 2, 7)], ids=str)
@pytest.mark.slow
def test_batch_norm_in_chunks_and_whole(gpu, shape):
    assert_same_step(*pair(nn.BatchNorm1d(2)), [(torch.randn(shape) + 3).requires_grad_()])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 9, 3, 5), (1, 4, 130, 1), (3, 1, 2, 2)], ids=str)
def test_a_linear_scan(gpu, shape):
    def scan(a, b):
        return torch.ops.ortgrad.linear_scan(a.sigmoid(), b, 1)

    wrapped, eager = pair(Lambda(scan))
    assert_same_step(wrapped, eager, [torch.randn(shape, requires_grad=True) for _ in "ab"])
    assert kinds(wrapped).count("LinearScan") == 2 or shape[1] == 1


def test_a_train_step_updates_in_place(gpu):
    ours, eager = (nn.Sequential(nn.Linear(5, 3), Lambda(lambda y: y.exp().mean())) for _ in "ab")
    eager.load_state_dict(ours.state_dict())
    step = ortgrad.TrainStep(ours, torch.optim.AdamW(ours.parameters(), 0.1))
    optimizer = torch.optim.AdamW(eager.parameters(), 0.1)
    for x in torch.randn(3, 4, 5):
        step(x)
        optimizer.zero_grad()
        eager(x).backward()
        optimizer.step()
    assert_same(ours.state_dict(), eager.state_dict())
    assert "Update" in kinds(step)


def test_a_kernel_that_differs_gives_way_to_its_body_for_good(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("ORTMODULE_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(pointwise.FORMULAS, "Tanh", lambda x: x / (1 + abs(x)))
    x, weight = torch.randn(3, 8, requires_grad=True), torch.randn(8, 8)
    launches = []
    for _ in range(2):
        wrapped, eager = pair(Lambda(lambda x: (x.tanh() @ weight).exp()))
        with pytest.warns(RuntimeWarning, match=r"tanh at .*test_triton.py:\d+ differs") as told:
            assert_same_step(wrapped, eager, [x])
        assert len(told) == 1
        took = {node for kernel in wrapped.report().graphs[0].kernels for node in kernel.nodes}
        assert "Exp" in took and "Tanh" not in took
        launches.append(gpu.launches - sum(launches))
        trials._verdicts.clear()  # As in another process.
    assert launches[1] == len(kinds(wrapped)) < launches[0]


def test_an_element_that_a_kernel_leaves_out_is_noticed(gpu, monkeypatch):
    compile_ = gpu.compile

    def one_short(source):
        return compile_(source._replace(text=source.text.replace("[], 35,", "[], 34,")))

    monkeypatch.setattr(gpu, "compile", one_short)
    with pytest.warns(RuntimeWarning, match="differs from its standard operators"):
        assert_same_step(*pair(Lambda(torch.sigmoid)), [torch.randn(5, 7, requires_grad=True)])


def test_a_kernel_that_does_not_compile_gives_way_too(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "compile", lambda source: 1 / 0)
    wrapped, eager = pair(block())
    with pytest.warns(RuntimeWarning, match="could not be compiled or tried.*ZeroDivisionError"):
        assert_same_step(wrapped, eager, [torch.randn(4, 6, requires_grad=True)])
    assert not kinds(wrapped)


def test_a_trial_leaves_the_generators_alone(gpu):
    before = torch.get_rng_state()
    wrap(torch.exp, kernels="generated")(torch.ones(9))
    assert gpu.launches == 2 and torch.equal(torch.get_rng_state(), before)


def test_an_index_out_of_range_is_an_assertion_in_the_kernel(gpu):
    model, table = wrap(F.embedding, kernels="generated"), torch.randn(5, 3)
    assert_same(model(torch.tensor([4, 0]), table), table[[4, 0]])
    with pytest.raises(IndexError):
        model(torch.tensor([4, 5]), table)
    assert "an index is out of range" in str(gpu.error)


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_with_no_gpu(gpu, capability):
    model = nn.Sequential(nn.Embedding(9, 20), nn.Dropout(0.1), nn.LayerNorm(20)).bfloat16()
    with torch.no_grad():
        wrap(model, kernels="generated")(torch.tensor([[1, 8, 3]]))
    (source,) = gpu.sources.values()
    assert compiler.binary(source, capability).image.startswith(b"\x7fELF")


@pytest.mark.standins
def test_compiled_kernels_go_to_the_driver_on_the_current_stream(monkeypatch):
    monkeypatch.setattr(Gpu, "compile", really_compile)
    model, side = wrap(lambda x: x.exp() + 1, kernels="generated"), torch.cuda.Stream()
    for stream in (side, torch.cuda.default_stream()):
        with torch.cuda.stream(stream):
            calls = warm_step(model, given(3, 8))
        launches = [call for call in calls if call.name == "cuLaunchKernel"]
        assert len(launches) == 2 and streams(launches) == {(0, stream.cuda_stream)}
        assert not disturbances(calls)


@pytest.mark.standins
def test_without_triton_standard_operators_run_and_the_report_says_why(monkeypatch):
    monkeypatch.setattr(compiler, "version", lambda: "")
    model = wrap(nn.LayerNorm(8).to(CUDA), kernels="generated")
    assert standins.kernels(warm_step(model, given(3, 8))) and not kinds(model)
    assert "Triton is not installed" in str(model.report())


@pytest.mark.standins
def test_dropout_s_seeds_follow_the_device_s_generator_with_no_launch():
    def seeds(count):
        return [tuple(next_seed(CUDA).cpu().tolist()) for _ in range(count)]

    torch.cuda.manual_seed(1)
    state, on_the_host = torch.cuda.get_rng_state(), torch.get_rng_state()
    with standins.logged() as calls:
        first = seeds(600)
    assert len(set(first)) == 600 and not standins.launches(calls)
    torch.cuda.set_rng_state(state)  # As a checkpoint does.
    assert seeds(600) == first
    torch.cuda.manual_seed(2)
    assert set(seeds(600)).isdisjoint(first)
    assert torch.equal(torch.get_rng_state(), on_the_host)
