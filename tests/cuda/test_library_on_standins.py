"""Library calls on PyTorch's real CUDA operators, which check their arguments and pick kernels."""

import re
from collections import Counter

import pytest
import torch
from torch import nn
from torch.backends import cudnn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import ortgrad
from ortgrad.capture.library_calls import Family
from ortgrad.targets.choice import target_for
from ortgrad.targets.cuda.trials import AGREES, Trials
from tests.cuda import library_cases as cases
from tests.cuda import standins
from tests.cuda.checks import CUDA, disturbances, streams
from tests.cuda.library_cases import CASES, Case, PackedAttention, calls_of
from tests.cuda.test_library import mostly_slow

pytestmark = [pytest.mark.standins, pytest.mark.triton]
slow = pytest.mark.slow
_HEAVY = re.compile(r"flash|fmha|conv_depthwise|cudnnBackendExecute|cudnnRNN")


def both(case, dtype=torch.float32):
    """The model wrapped and bare, and its inputs."""
    model = case.model().to(CUDA, dtype)
    return ortgrad.ORTModule(model, fallback="never"), model, case.inputs(dtype, CUDA)


def logged_step(model, given):
    for _ in range(2):
        with standins.logged() as calls:
            ys = [y for y in tree_leaves(model(*given)) if y.requires_grad]
            torch.autograd.backward(ys, list(map(torch.empty_like, ys)))
    return calls


def heavy(calls):
    """The kernels and cuDNN engines that do the real work."""
    named = (f"{call.name} {call.detail}" for call in standins.launches(calls))
    return Counter(filter(_HEAVY.search, named))


def assert_eager_s_kernels(wrapped, eager, given):
    ours = logged_step(wrapped, given)
    assert heavy(ours) == heavy(logged_step(eager, given))
    assert not disturbances(ours) and streams(ours) == {(0, 0)}
    return heavy(ours)


@pytest.mark.parametrize("dtype", mostly_slow([torch.float32, torch.bfloat16]), ids=str)
@pytest.mark.parametrize("name", cases.CONVOLUTIONS | cases.RECURRENT)
def test_cudnn_runs_what_it_does_for_eager(name, dtype):
    wrapped, eager, given = both(CASES[name], dtype)
    assert assert_eager_s_kernels(wrapped, eager, given)
    assert calls_of(wrapped) == set(CASES[name].calls.split())


def test_each_flag_reaches_a_convolution_that_is_already_compiled(monkeypatch, precision):
    wrapped, eager, given = both(CASES["conv"])
    usual = assert_eager_s_kernels(wrapped, eager, given)
    changes = [
        lambda: monkeypatch.setattr(cudnn, "deterministic", True),
        lambda: precision(cudnn.conv, "ieee"),
        lambda: monkeypatch.setattr(cudnn, "enabled", False),
    ]
    for change in changes:
        change()
        assert usual != (usual := assert_eager_s_kernels(wrapped, eager, given))
    assert len(wrapped.report().graphs) == 1 and not wrapped.report().fallbacks


@slow
def test_cudnn_searches_for_a_convolution_if_asked(monkeypatch):
    wrapped, _, given = both(Case(cases.layer(nn.Conv2d, 3, 7, 2), [(2, 3, 5, 9)], ""))
    usual = heavy(logged_step(wrapped, given)).total()
    monkeypatch.setattr(cudnn, "benchmark", True)
    with standins.logged() as calls:
        wrapped(torch.ones(3, 3, 5, 9, device=CUDA))
    assert heavy(calls).total() > usual


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", cases.ATTENTION)
def test_attention_runs_eager_s_kernel(name, dtype):
    wrapped, eager, given = both(CASES[name], dtype)
    assert bool(assert_eager_s_kernels(wrapped, eager, given)) == ("Attention" in calls_of(wrapped))


@pytest.mark.parametrize("name", mostly_slow(["packed", "cross", "padded keys"]))
def test_each_call_follows_sdpa_kernel_in_both_passes(name):
    case = CASES[name]._replace(make=cases.layer(PackedAttention, 0.25))
    wrapped, eager, given = both(case if name == "packed" else CASES[name], torch.bfloat16)
    seen = []
    for kernel in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"):

        def under(model, kernel=kernel):
            allowed = [getattr(SDPBackend, kernel), SDPBackend.MATH]
            return sdpa_kernel(allowed, set_priority=True)(model)

        seen.append(assert_eager_s_kernels(under(wrapped), under(eager), given))
    assert seen[1] and seen[2] and seen[1] != seen[2] and not seen[3]
    assert len(wrapped.report().graphs) == 1


@slow
def test_dropout_moves_the_generator_on_and_keeps_its_seed():
    wrapped, _, given = both(Case(cases.layer(PackedAttention, 0.25), [(2, 5, 8)], ""))
    torch.manual_seed(7)
    generator = torch.cuda.default_generators[0]
    logged_step(wrapped, given)
    assert generator.initial_seed() == 7 and generator.get_offset() > 0


@slow
@pytest.mark.parametrize("name", cases.OTHERS)
def test_the_others_do_not_wait(name):
    wrapped, _, given = both(CASES[name])
    calls = logged_step(wrapped, given)
    assert calls_of(wrapped) >= set(CASES[name].calls.split())
    assert not disturbances(calls)


@slow
def test_an_embedding_s_gradient_is_deterministic_on_request():
    wrapped, _, given = both(CASES["embedding"])
    usual = logged_step(wrapped, given)
    torch.use_deterministic_algorithms(True)
    try:
        ordered = logged_step(wrapped, given)
    finally:
        torch.use_deterministic_algorithms(False)
    assert ["sort" in str(calls).lower() for calls in (usual, ordered)] == [False, True]


@slow
@pytest.mark.parametrize("name", ["conv", "packed", "lstm"])
def test_calls_follow_the_stream_and_the_device(name):
    case, device = CASES[name], torch.device("cuda", 1)
    wrapped = ortgrad.ORTModule(case.model().to(device), fallback="never")
    with torch.cuda.stream(side := torch.cuda.Stream(device)), torch.cuda.device(0):
        calls = logged_step(wrapped, case.inputs(device=device))
    assert streams(calls) == {(1, side.cuda_stream)}


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", Family)
def test_each_trial_runs_to_its_verdict(family, dtype, monkeypatch):
    """No kernel runs here, so the verdict itself means nothing."""
    verdicts = []
    monkeypatch.setattr(
        Trials, "_verdict", lambda _, __, agrees: verdicts.append(agrees()) or AGREES
    )
    narrow = Family.ATTENTION, Family.CONVOLUTION, Family.RECURRENCE, Family.LINEAR
    dtype = dtype if family in narrow or dtype == torch.float32 else torch.float64
    assert target_for(CUDA, "generated").offers(family, dtype) and len(verdicts) == 1
