"""Library calls against eager, on the CPU's tensors. See libraries.py for CUDA's own operators."""

import copy
import random
import signal

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import ortgrad
from ortgrad.runtime.library import invocation
from ortgrad.targets import choice
from ortgrad.targets.cuda import trials
from tests.cuda import library_cases as cases
from tests.cuda import standins
from tests.cuda.interpreter import InterpretedKernels
from tests.cuda.library_cases import CASES, PackedAttention, calls_of
from tests.eager_check import Lambda, assert_same, assert_same_step, check, pair, rand, step

pytestmark = [
    pytest.mark.filterwarnings("error:The library call"),
    pytest.mark.skipif(standins.are_loaded(), reason="it needs no CUDA, and runs without"),
]
slow = pytest.mark.slow
FUSED = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
KERNELS = [*FUSED, SDPBackend.MATH]
QUICK = "conv", "packed", "deep lstm", "max pool"


@pytest.fixture(autouse=True)
def _library_calls(monkeypatch, request):
    """Triton's interpreter is slow, so the nodes between the calls stay standard ones."""

    def target(_):
        made = InterpretedKernels()
        made._permits = None if request.node.get_closest_marker("triton") else lambda _: False
        return made

    monkeypatch.setattr(choice, "GeneratedCpu", target)


def mostly_slow(values, *quick):
    return [x if x in quick else pytest.param(x, marks=slow) for x in values]


def compare(case, dtype=torch.float32):
    wrapped, eager = pair(case.model().to(dtype))
    assert_same_step(wrapped, eager, case.inputs(dtype))
    assert calls_of(wrapped) >= set(case.calls.split())
    return wrapped, eager


@pytest.mark.parametrize("name", mostly_slow(CASES, *QUICK))
def test_equals_eager(name):
    compare(CASES[name])


@slow
@pytest.mark.triton
@pytest.mark.parametrize("name", CASES)
def test_equals_eager_between_generated_kernels(name):
    compare(CASES[name])


@slow
@pytest.mark.parametrize("name", cases.CONVOLUTIONS | cases.RECURRENT | cases.OTHERS)
def test_float64(name):
    if "fft" not in name:  # The FFT cases compute in float32, whatever their inputs.
        compare(CASES[name], torch.float64)


@slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["conv", "transposed", "cross", "padded keys", "lstm", "max pool"])
def test_half_precision(name, dtype):
    compare(CASES[name], dtype)


@slow
@pytest.mark.parametrize("kernel", KERNELS, ids=str)
@pytest.mark.parametrize("name", cases.ATTENTION)
def test_each_kernel_of_attention(name, kernel):
    case = CASES[name]
    (wrapped, eager), given = pair(case.model()), case.inputs()
    with sdpa_kernel([kernel, SDPBackend.MATH]):
        found = step(wrapped, given, {})
    assert_same(found, step(eager, given, {}), again=lambda: step(copy.deepcopy(eager), given, {}))


@pytest.mark.parametrize(
    "name", mostly_slow(["conv", "channels last", "packed", "lstm", "max pool"])
)
def test_sizes_that_vary(name):
    case = CASES[name]
    wrapped, eager = pair(case.model())
    ((batch, second, *rest),) = case.shapes
    for more in range(1, 5):
        shape = [second + more, *rest] if len(rest) == 1 else [second, *(n + more for n in rest)]
        assert_same_step(wrapped, eager, [rand(batch + more, *shape)])
    last = wrapped.report().graphs[-1]
    assert len(wrapped.report().graphs) <= 3
    assert {call.kind for call in last.library_calls} >= set(case.calls.split())


@slow
def test_masks_and_states_whose_sizes_vary():
    attention, recurrent = pair(cases.attend), pair(CASES["deep lstm"].model())
    for batch, rows, keys in [(2, 5, 7), (3, 6, 9), (4, 33, 16), (5, 3, 4)]:
        given = [rand(batch, 2, n, 8) for n in (rows, keys, keys)]
        assert_same_step(*attention, [*given, torch.rand(batch, 1, 1, keys) < 0.8])
        assert_same_step(*recurrent, [rand(rows, batch, 3), rand(4, batch, 2), rand(4, batch, 5)])
    for wrapped, _ in (attention, recurrent):
        assert len(wrapped.report().graphs) <= 3 and wrapped.report().graphs[-1].library_calls


@slow
@pytest.mark.parametrize("name", ["conv", "packed", "deep lstm"])
def test_a_second_wrapper_takes_its_calls_from_the_cache(name, monkeypatch, tmp_path):
    monkeypatch.setenv("ORTMODULE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(InterpretedKernels, "key", lambda _: "interpreted")
    monkeypatch.setattr(trials, "_verdicts", {})
    compare(CASES[name])
    monkeypatch.setattr(trials, "_verdicts", {})
    monkeypatch.setattr(InterpretedKernels, "compile", None)
    compare(CASES[name])


@slow
@pytest.mark.parametrize("name", ["packed", "lstm"])
def test_graphs_can_be_saved_for_people_to_read(name, tmp_path):
    options = ortgrad.DebugOptions(save_onnx=True, onnx_prefix="m", save_path=str(tmp_path))
    model, given = CASES[name].model(), CASES[name].inputs()
    assert_same_step(ortgrad.ORTModule(model, options), copy.deepcopy(model), given)
    assert (tmp_path / "m_backward.onnx").exists()


@slow
@pytest.mark.parametrize("name", ["conv", "packed", "gru", "max pool", "ctc"])
def test_without_gradients(name):
    case = CASES[name]
    (wrapped, eager), given = pair(case.model()), case.inputs()
    with torch.inference_mode():
        assert_same(wrapped(*given), eager(*given))
    assert calls_of(wrapped)


@slow
@pytest.mark.parametrize("seed", range(24))
def test_any_window(seed):
    draw = random.Random(seed)
    axes, groups = draw.randint(1, 2), draw.randint(1, 2)
    kernel, stride, gap = ([draw.randint(1, 3) for _ in range(axes)] for _ in range(3))
    pads, ceil = [draw.randint(0, k // 2) for k in kernel], draw.random() < 0.5
    extra = [draw.randrange(max(pair)) for pair in zip(stride, gap, strict=True)]
    layers = nn.ModuleList([
        getattr(nn, f"Conv{axes}d")(4, 2, kernel, stride, pads, gap, groups),
        getattr(nn, f"ConvTranspose{axes}d")(4, 2, kernel, stride, pads, extra, groups, True, gap),
        getattr(nn, f"MaxPool{axes}d")(kernel, stride, pads, gap, True, ceil),
        getattr(nn, f"AvgPool{axes}d")(kernel, stride, pads, ceil),
    ])  # fmt: skip
    model = Branches(layers)
    check(model, rand(2, 4, *(draw.randint(7, 10) for _ in range(axes))))


class Branches(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return [layer(x) for layer in self.layers]


def test_both_gradients_of_a_convolution_are_one_call_and_the_report_says_so():
    wrapped, _ = compare(CASES["conv"])
    (graph,) = wrapped.report().graphs
    assert [(call.graph, call.kind) for call in graph.library_calls] == [
        ("forward", "Conv"),
        ("backward", "ConvGrad"),
    ]
    assert "library call" in str(wrapped.report()) and not wrapped.report().fallbacks


@slow
def test_attention_saves_no_scores():
    wrapped = check(cases.attend, *(rand(1, 1, 256, 8) for _ in range(3)))
    assert wrapped.report().graphs[0].saved_bytes < 256 * 256


@slow
@pytest.mark.parametrize("shape", [(2, 5, 8), (2, 2, 2, 5, 8)], ids=["3-D", "5-D"])
def test_attention_that_eager_does_not_fuse_runs_as_its_body(shape):
    assert not calls_of(check(cases.attend, *(rand(*shape) for _ in range(3))))


@pytest.mark.parametrize("kernel", mostly_slow(KERNELS, FUSED[1]), ids=str)
def test_dropout_follows_the_seed_and_its_gradient_has_the_same_mask(kernel):
    wrapped = ortgrad.ORTModule(
        Lambda(lambda *x: cases.attend(*x, dropout_p=0.25)), fallback="never"
    )
    q, k = rand(2, 2, 16, 8), rand(2, 2, 8, 8)
    v = torch.eye(8).repeat(2, 2, 1, 1).requires_grad_()  # The result shows the attention weights.
    with sdpa_kernel([kernel, SDPBackend.MATH]):
        torch.manual_seed(1)
        y, other = wrapped(q, k, v), wrapped(q, k, v)
        torch.manual_seed(1)
        assert torch.equal(y, wrapped(q, k, v)) and not torch.equal(y, other)
    assert 0.18 < (y == 0).float().mean() < 0.32
    expected = ((q @ k.mT / 8**0.5).softmax(3) * (y != 0) / 0.75) @ v
    dy = torch.randn_like(y)  # By now, the flags allow every kernel again.
    gradients = [torch.autograd.grad(result, [q, k, v], dy) for result in (y, expected)]
    assert_same([y, gradients[0]], [expected, gradients[1]])


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


@slow
@pytest.mark.parametrize("kernel", [FUSED[0], FUSED[1], SDPBackend.MATH], ids=str)
@pytest.mark.parametrize("how", ["inside", "reentrant", "around", "recompute"])
def test_dropout_is_the_same_when_computed_again(how, kernel):
    model, x = PackedAttention(0.3), rand(16, 40, 8)
    again = ortgrad.ORTModule(
        Checkpointed(model, how == "reentrant") if how in ("inside", "reentrant") else model,
        fallback="never",
        recompute=how == "recompute",
    )
    with sdpa_kernel([kernel, SDPBackend.MATH]):
        expected = step(ortgrad.ORTModule(model, fallback="never"), [x], {})
        found = step(Checkpointed(again, False) if how == "around" else again, [x], {})
    for part in ("outputs", "input gradients"):
        assert_same(found[part], expected[part])
    assert "AttentionGrad" in calls_of(again)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = PackedAttention(0.3), PackedAttention(0.2)
        self.lstm, self.drop = nn.LSTM(16, 8, 2, dropout=0.5), nn.Dropout(0.4)

    def forward(self, x):
        return self.drop(self.second(self.lstm(self.drop(self.first(x)))[0]))


@slow
def test_check_compares_dropout_with_eager():
    wrapped = ortgrad.ORTModule(Dropping(), fallback="never")
    assert ortgrad.check(wrapped, rand(2, 5, 8))
    assert {"Attention", "RecurrenceGrad"} <= calls_of(wrapped)


def penalized(model, x):
    y = model(x)
    (dx,) = torch.autograd.grad(
        (y if torch.is_tensor(y) else y[0]).sin().sum(), x, create_graph=True
    )
    return torch.autograd.grad(dx.square().sum(), [x, *model.parameters()], materialize_grads=True)


@slow
@pytest.mark.parametrize("name", ["conv", "transposed", "packed", "lstm", "relu", "max pool"])
def test_second_derivative(name):
    case = CASES[name]
    (wrapped, eager), (x,) = pair(case.model()), case.inputs()
    found = penalized(wrapped, x)
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False):
        assert_same(found, penalized(eager, x), again=lambda: penalized(eager, x))


@slow
def test_second_derivative_of_dropout_is_refused_or_left_to_pytorch():
    model, x = PackedAttention(0.3), rand(2, 5, 8)
    with pytest.raises(ortgrad.UnsupportedError, match="hides the dropout"):
        penalized(ortgrad.ORTModule(model, fallback="never"), x)
    wrapped = ortgrad.ORTModule(model)
    with sdpa_kernel(SDPBackend.MATH):
        loss = wrapped(x).sin().sum()
        (plain,) = torch.autograd.grad(loss, x, retain_graph=True)
        with pytest.warns(ortgrad.FallbackWarning, match="hides the dropout"):
            (dx,) = torch.autograd.grad(loss, x, create_graph=True)
    assert_same(dx, plain)


@slow
@pytest.mark.parametrize("enabled", [True, False], ids=["cuDNN", "no cuDNN"])
@pytest.mark.parametrize("name", ["deep lstm", "gru"])
def test_recurrent_layers_go_backward_twice(name, enabled, monkeypatch):
    case = CASES[name]
    (wrapped, eager), given = pair(case.model()), case.inputs()
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "enabled", enabled)
        ours, theirs = (model(*given)[0].square().sum() for model in (wrapped, eager))
    expected = torch.autograd.grad(theirs, given)
    for _ in range(2):
        assert_same(torch.autograd.grad(ours, given, retain_graph=True), expected)


def test_no_mode_sees_a_call_and_autocast_leaves_it_alone():
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **kwargs or {})

    case = CASES["conv"]
    (wrapped, eager), (x,) = pair(case.model()), case.inputs()
    expected, loss = torch.autograd.grad(eager(x).sum(), x), wrapped(x).sum()
    with Watching(), torch.autocast("cpu"):
        found = torch.autograd.grad(loss, x)
    assert_same(found, expected)
    assert not any("conv" in name for name in seen)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(9, 4), nn.Conv1d(4, 8, 3, padding=1)
        self.attention, self.gru = PackedAttention(), nn.GRU(16, 4, batch_first=True)

    def forward(self, tokens):
        return self.gru(self.attention(self.conv(self.embed(tokens).mT).mT))[0].square().mean()


@slow
def test_a_train_step_takes_them_all_in_one_graph():
    eager = copy.deepcopy(model := Mixed())
    train = ortgrad.TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.5))
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.5)
    for length in (5, 5, 6, 7):
        tokens = torch.randint(9, (2, length))
        optimizer.zero_grad()
        (loss := eager(tokens)).backward()
        optimizer.step()
        assert_same(train(tokens), loss.detach())
    assert_same(dict(model.state_dict()), dict(eager.state_dict()))
    assert {"ScatterAdd", "ConvGrad", "AttentionGrad", "RecurrenceGrad"} <= calls_of(train)


def _interrupt():
    signal.raise_signal(signal.SIGINT)


def _run_out_of_memory():
    raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize(
    ("fault", "error"),
    [(_interrupt, KeyboardInterrupt), (_run_out_of_memory, torch.OutOfMemoryError)],
)
def test_a_failed_call_raises_as_itself_and_no_weight_moves(fault, error, monkeypatch):
    faults, real = [], invocation.FUNCTIONS["ConvGrad"]

    def failing(dy, x, w, **settings):
        if faults and w is None:  # In the first layer, after the last layer's gradients are done.
            faults.pop()()
        real(dy, x, w, **settings)

    monkeypatch.setitem(invocation.FUNCTIONS, "ConvGrad", failing)
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Conv1d(3, 2, 2), Lambda(torch.mean))
    eager, x = copy.deepcopy(model), torch.randn(2, 2, 6)
    optimizers = [torch.optim.Adam(m.parameters(), lr=0.1) for m in (model, eager)]
    train = ortgrad.TrainStep(model, optimizers[0])
    for _ in range(2):
        train(x)
        optimizers[1].zero_grad()
        eager(x).backward()
        optimizers[1].step()
        faults.append(fault)
        with pytest.raises(error):
            train(x)
        assert_same(dict(model.state_dict()), dict(eager.state_dict()))


@pytest.mark.parametrize(
    ("name", "function"),
    [("conv", "ConvGrad"), pytest.param("cross", "AttentionGrad", marks=slow),
     pytest.param("gru", "Recurrence", marks=slow)],
)  # fmt: skip
def test_a_call_that_fails_its_trial_gives_way_to_standard_operators(name, function, monkeypatch):
    real = invocation.FUNCTIONS[function]

    def wrong(*operands, out, **settings):
        real(*operands, out=out, **settings)
        next(y for y in out if y is not None).mul_(1.1)

    monkeypatch.setitem(invocation.FUNCTIONS, function, wrong)
    monkeypatch.setattr(trials, "_verdicts", {})
    with pytest.warns(RuntimeWarning, match="The library call for .* Standard operators run"):
        wrapped = check(CASES[name].model(), *CASES[name].inputs())
    assert not calls_of(wrapped)


@slow
def test_a_gradient_with_another_mask_fails_the_trial(monkeypatch):
    real = invocation.FUNCTIONS["AttentionGrad"]

    def reseeded(*operands, plan, **settings):
        real(*operands, plan=plan + 4, **settings)

    monkeypatch.setitem(invocation.FUNCTIONS, "AttentionGrad", reseeded)
    monkeypatch.setattr(trials, "_verdicts", {})
    with pytest.warns(RuntimeWarning, match="The library call for attention"):
        check(CASES["cross"].model(), *CASES["cross"].inputs())


@slow
def test_bad_data_raises_as_in_eager():
    wrapped = ortgrad.ORTModule(Lambda(torch.linalg.cholesky), fallback="never")
    wrapped(torch.eye(3))
    with pytest.raises(torch.linalg.LinAlgError):
        wrapped(-torch.eye(3))
