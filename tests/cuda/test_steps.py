"""Whole training steps, by the CUDA builds of PyTorch and ONNX Runtime, on the stand-ins."""

import contextlib
import itertools

import pytest
import torch

import ortgrad
from benchmarks import workloads
from ortgrad.runtime.ort import release
from tests.cuda import standins
from tests.cuda.checks import CUDA, KERNELS, assert_well_placed, disturbances, streams, wrap

pytestmark = pytest.mark.standins
PRECISIONS = ["float32", "autocast float16", "autocast bfloat16", "float16", "bfloat16"]
QUICK = [("float32", "standard"), ("autocast bfloat16", "generated")]


def prepared(model, batch, precision):
    """The model and batch on the GPU, and the context to call it in."""
    dtype = getattr(torch, precision.split()[-1])
    mixed = precision.startswith("autocast")
    stored = torch.float32 if mixed else dtype
    batch = [x.to(CUDA, stored if x.is_floating_point() else None) for x in batch]
    context = torch.autocast("cuda", dtype) if mixed else contextlib.nullcontext()
    return model.to(CUDA, stored), batch, context


def assert_quiet(model, batch, context, **settings):
    """Once warm, a step only queues work, on the current stream."""
    for _ in range(3):
        model.zero_grad()
        with standins.logged() as calls:
            with context:
                result = model(*batch, **settings)
            getattr(result, "loss", result).backward()
    assert not disturbances(calls)
    assert streams(calls) == {(0, 0)}
    assert any(call.stream == 1 or call.name == "cuLaunchKernel" for call in calls), "none was ours"
    for p in model.parameters():
        assert (p.grad.device, p.grad.dtype, p.grad.shape) == (p.device, p.dtype, p.shape)
    return result


@pytest.mark.parametrize(
    ("precision", "kernels"),
    [
        pytest.param(*pair, marks=[pytest.mark.slow] * (pair not in QUICK))
        for pair in itertools.product(PRECISIONS, KERNELS)
    ],
)
@pytest.mark.parametrize("name", workloads.WORKLOADS)
@pytest.mark.sampled(6)
def test_workload(name, precision, kernels, graphs):
    model, batch, context = prepared(*workloads.WORKLOADS[name](), precision)
    loss = assert_quiet(wrap(model, kernels=kernels), batch, context)
    assert len(graphs) >= 2
    if release() >= (1, 24):  # The first release that reports each node's provider.
        for graph in list(graphs):
            assert assert_well_placed(graph).on_gpu
    with context:
        assert loss.dtype == model(*batch).dtype


@pytest.mark.slow
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("precision", ["float32", "autocast bfloat16"])
@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workload_in_a_train_step(name, precision, kernels):
    model, batch, context = prepared(*workloads.WORKLOADS[name](), precision)
    step = ortgrad.TrainStep(model, torch.optim.AdamW(model.parameters()), kernels=kernels)
    for _ in range(3):
        with context, standins.logged() as calls:
            step(*batch)
    assert not disturbances(calls)
    assert streams(calls) == {(0, 0)}


@pytest.mark.slow
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_distilbert_at_any_length(precision, kernels, graphs):
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    model, _, context = prepared(
        DistilBertForSequenceClassification(DistilBertConfig()).train(), [], precision
    )
    wrapped = wrap(model, kernels=kernels)
    for shape in [(4, 32), (5, 40), (3, 17), (6, 9)]:
        tokens = torch.randint(1000, shape).to(CUDA)
        labels = torch.zeros(shape[0], dtype=torch.int64).to(CUDA)
        assert_quiet(wrapped, [tokens, torch.ones(shape).long().to(CUDA)], context, labels=labels)
    assert len(wrapped.report().graphs) <= 3
    placements = list(map(assert_well_placed, list(graphs)))
    assert any(found.sizes_on_cpu for found in placements)
