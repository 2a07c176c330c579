"""`export_gradients`, against eager PyTorch."""

import copy
import random

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortgrad
from tests.eager_check import Lambda, assert_same
from tests.export.hosts import host


@pytest.fixture
def path(tmp_path):
    return tmp_path / "gradients.onnx"


class Function(nn.Module):
    """A function of one argument, `x`, and of the module, which has a weight `w`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.function(self, x)


def compare(run, module, x, name="x", weights=()):
    module, x = copy.deepcopy(module), x.clone().requires_grad_()
    y = module(x)
    cotangent = torch.randn_like(y)
    variables = [x, *map(module.get_parameter, weights)]
    gradients = torch.autograd.grad(y, variables, cotangent, materialize_grads=True)
    names = ["output", *(f"{key}.grad" for key in (name, *weights))]
    found = run({name: x, "output.grad": cotangent})
    assert list(found) == names
    assert_same([torch.from_numpy(found[key]) for key in names], [y.detach(), *gradients])


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(4, 3, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layer(x)[0]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 1)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.layers(x, mask)


def _clamps_its_weight(self, x):
    self.w.data.clamp_(-0.5, 0.5)
    return x * self.w


def _without_grad(self, x):
    with torch.no_grad():
        scale = (x * self.w).abs().amax()
    return x * scale + x.detach().sin() * self.w


TABLE = torch.arange(4.0)
MODULES = {
    "convolution": lambda: Function(
        lambda self, x: F.max_pool1d(F.conv1d(x.mT, self.w.view(1, 4, 1), padding=2).relu(), 2)
    ),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "transformer": Transformer,
    "matrix by vector": lambda: Function(lambda self, x: (x.mT @ x).sin().mT @ self.w),
    "no_grad": lambda: Function(_without_grad),
    "data": lambda: Function(_clamps_its_weight),
    "outer tensor": lambda: Function(lambda self, x: x * TABLE + torch.from_numpy(np.ones(4, "f"))),
    "sizes": lambda: Function(
        lambda self, x: x[:, : (x.shape[1] + 1) // 2] / x.shape[1] ** 0.5 * torch.tensor(x.shape[0])
    ),
    "requires_grad": lambda: Function(lambda self, x: x * 2 if (x * self.w).requires_grad else x),
    "checkpoint": lambda: Function(
        lambda self, x: torch.utils.checkpoint.checkpoint(
            torch.sin, x * self.w, use_reentrant=False
        )
    ),
    "booleans": lambda: Function(
        lambda self, x: x * torch.where(x > 0, x > 1, x < -1) + x.double().erf().float()
    ),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.sampled(5)
def test_gradients_hold_at_other_sizes(name, path):
    module = MODULES[name]()
    weights = [key for key, _ in module.named_parameters()]
    axes = {"x": {0: "batch", 1: "length"}}
    ortgrad.export_gradients(
        module, (torch.randn(1, 5, 4),), path, wrt=["x", *weights], dynamic_axes=axes
    )
    run = host(path)
    for size in ((1, 5), (3, 2), (20, 7)):
        compare(run, module, torch.randn(*size, 4), weights=weights)
    assert [d.dim_param for d in onnx.load(path).graph.input[0].type.tensor_type.shape.dim] == [
        "batch", "length", "",
    ]  # fmt: skip


def test_activations_are_taken_as_the_submodule_returned_them(path):
    """The in-place ReLU overwrites both the convolution's result and a view of another."""
    module = nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.ReLU(inplace=True), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 2)
    ).requires_grad_(False)
    x, cotangent = torch.randn(3, 2, 4, 4), torch.randn(3, 2)
    before = copy.deepcopy(module.state_dict())
    ortgrad.export_gradients(module, x, path, wrt=["0", "3"])
    assert_same(dict(module.state_dict()), dict(before))
    found = host(path)({"input": x, "output.grad": cotangent})
    first = module[0](x).requires_grad_()
    second = module[2:4](first.relu())
    gradients = torch.autograd.grad(module[4](second), [first, second], cotangent)
    actual = [torch.from_numpy(found[name]) for name in ("0", "3", "0.grad", "3.grad")]
    assert_same(actual, [first, second, *gradients])


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(7, 3, padding_idx=0), nn.Linear(3, 7)
        self.head.weight = self.tokens.weight

    def forward(self, ids, pair, scale=1.0, **more):
        logits = self.head(self.tokens(ids) * pair[0] + pair[1] * scale) + more["shift"]
        return {"logits": logits, "best": logits.argmax(-1), "parts": (logits.sum(), None)}


def test_names_of_nested_arguments_results_and_tied_weights(path):
    module, ids = Structured(), torch.tensor([0, 2, 2])
    a, b, shift = (torch.randn(size, requires_grad=True) for size in (3, 3, 7))
    args = {"ids": ids, "pair": (a, b), "scale": 3.0, "shift": shift}
    ortgrad.export_gradients(module, args, path, of="logits", wrt=["pair.1", "head.weight"])
    cotangent = torch.randn(3, 7)
    feeds = {"ids": ids, "pair.0": a, "pair.1": b, "shift": shift, "logits.grad": cotangent}
    found = host(path)(feeds)
    assert list(found) == ["logits", "best", "parts.0", "pair.1.grad", "head.weight.grad"]
    expected = torch.autograd.grad(module(**args)["logits"], [b, module.head.weight], cotangent)
    assert_same([torch.from_numpy(x) for x in list(found.values())[3:]], list(expected))
    ortgrad.export_gradients(module, args, path)
    assert [y.name for y in onnx.load(path).graph.output[3:]] == [
        "pair.0.grad", "pair.1.grad", "shift.grad",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda self, x: x * 2 if x.shape[0] > 3 else x, 9, 3),
        (lambda self, x: x.squeeze().sum(0), 2, 1),
        (lambda self, x: x if x.shape[0] % 2 else -x, 2, 5),
    ],
)
def test_a_size_that_takes_another_branch_fails_the_run(function, good, bad, path):
    module = Function(function)
    ortgrad.export_gradients(module, torch.randn(4, 4), path, dynamic_axes={"x": {0: "n"}})
    run = host(path)
    compare(run, module, torch.randn(good, 4))
    x = torch.randn(bad, 4)
    cotangent = x if module(torch.randn(4, 4)).dim() == 2 else x[0]
    with pytest.raises(Exception, match=r"needs .*n"):
        run({"x": x, "output.grad": cotangent})


def test_an_axis_that_the_module_fixes_is_refused(path):
    module = Function(lambda self, x: x * self.w)
    with pytest.raises(ortgrad.UnsupportedError, match=r"mul at .*py:\d+: .* axis 'x_1'"):
        ortgrad.export_gradients(module, torch.randn(3, 4), path, dynamic_axes={"x": [1]})


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, dy):
        return -dy


def _hooks(self, x):
    y = x * self.w
    if y.requires_grad:
        y.register_hook(torch.neg)
    return y


def _catches(self, x):
    try:
        return x * x.sum().item()
    except RuntimeError:
        return x


def _edits_after_use(self, x):
    y = x * self.w
    self.w.data.mul_(2)
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: Reverse.apply(x), "Function Reverse at .*test_gradient_file.py"),
        (_hooks, r"register_hook at .*test_gradient_file.py:\d+: a hook is Python code"),
        (lambda self, x: x if x.sum() > 0 else -x, "values to Python"),
        (lambda self, x: x * self.w.tolist()[0], "tolist"),
        (_catches, "item"),
        (_edits_after_use, r"through `\.data`"),
        (lambda self, x: x * random.random(), "Python's or NumPy's generator"),
        (lambda self, x: torch.autograd.grad(x.sum(), x)[0], "autograd inside forward"),
        (lambda self, x: torch.linalg.svdvals(x), "svd"),
        (lambda self, x: torch.fft.fft(x), "results must be real"),
        (lambda self, x: x * torch.empty_like(x).cauchy_(), "no random operator for cauchy"),
    ],
)
def test_what_no_file_can_hold_is_refused_by_name(function, message, path):
    with pytest.raises(ortgrad.UnsupportedError, match=message):
        ortgrad.export_gradients(Function(function), torch.randn(2, 4), path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("attach", "name"),
    [
        (lambda module: module[0].register_full_backward_hook(print), "'0'"),
        (lambda module: module[0].register_full_backward_pre_hook(print), "'0'"),
        (lambda module: module[0].bias.register_hook(print), "'0.bias'"),
    ],
)
def test_a_backward_hook_is_refused_by_name(attach, name, path):
    module = nn.Sequential(nn.Linear(4, 4))
    attach(module)
    with pytest.raises(ortgrad.UnsupportedError, match=f"hook on {name}"):
        ortgrad.export_gradients(module, torch.randn(2, 4), path)


def test_forward_hooks_run_and_grad_mode_does_not_matter(path):
    module = nn.Sequential(nn.Linear(4, 4))
    module[0].register_forward_hook(lambda layer, args, y: y.tanh())
    with torch.inference_mode():
        ortgrad.export_gradients(module, torch.randn(2, 4), path)
    compare(host(path), module, torch.randn(2, 4), "input")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wrt": ["head.wieght"]}, r"nearest are 'head\.weight'"),
        ({"wrt": ["ids"]}, "'ids', which is int64"),
        ({"wrt": [0]}, "takes names. The choices are 'ids'"),
        ({"of": "logit"}, "nearest are 'logits'"),
        ({"dynamic_axes": {"id": [0]}}, "nearest are 'ids'"),
        ({"dynamic_axes": {"ids": [1]}}, "axis 1 of 'ids', of rank 1"),
        ({"dynamic_axes": {"ids": {0: "n"}, "shift": {0: "n"}}}, "sizes 3 and 7"),
    ],
)
def test_bad_names(settings, message, path):
    args = {"ids": torch.tensor([0, 2, 2]), "pair": [torch.ones(3)] * 2, "shift": torch.ones(7)}
    with pytest.raises(ortgrad.OrtgradError, match=message):
        ortgrad.export_gradients(Structured(), args, path, **settings)


def test_the_activation_of_a_submodule_that_runs_twice_is_refused(path):
    layer = nn.Tanh()
    with pytest.raises(ortgrad.OrtgradError, match="more than once"):
        ortgrad.export_gradients(nn.Sequential(layer, layer), torch.ones(2), path, wrt="0")
    assert not layer._forward_hooks


@pytest.mark.parametrize("dynamic_axes", [None, {"args.0": [0]}])
def test_dropout_masks_are_fresh_independent_and_shared_with_backward(dynamic_axes, path):
    module = Lambda(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25), F.dropout(x, 0.001)))
    x = torch.ones(40_000)
    ortgrad.export_gradients(module, x, path, of="output.0", dynamic_axes=dynamic_axes)
    run, feeds = host(path), {"args.0": x, "output.0.grad": x}
    (a, b, rare, gradient), again = run(feeds).values(), run(feeds)["output.0"]
    np.testing.assert_array_equal(gradient, a)
    np.testing.assert_allclose(np.unique(a), [0, 4 / 3])
    # ONNX Runtime seeds itself from the clock. The bounds are over six standard deviations.
    assert abs((a == 0).mean() - 0.25) < 0.015
    assert 2 < (rare == 0).sum() < 90
    assert abs(np.corrcoef([a, b, again]) - np.eye(3)).max() < 0.035


@pytest.mark.parametrize(
    "draw",
    [
        torch.rand_like,
        torch.randn_like,
        lambda x: torch.randint(-3, x.shape[0] // 1000, x.shape),
        lambda x: torch.randperm(x.shape[0]),
        lambda x: torch.empty_like(x).uniform_(-1, 3),
        lambda x: torch.empty_like(x).normal_(2, 3),
        lambda x: torch.empty_like(x).exponential_(2),
        lambda x: torch.empty_like(x).log_normal_(0, 0.5),
        lambda x: torch.empty_like(x).bernoulli_(0.2),
    ],
)
def test_draws_have_pytorchs_distribution(draw, path):
    x = torch.ones(20_000)
    module = Lambda(lambda x: x * draw(x))
    ortgrad.export_gradients(module, x, path, dynamic_axes={"args.0": [0]})
    actual = np.sort(host(path)({"args.0": x, "output.grad": x})["output"])
    expected = np.sort(module(x).numpy())
    gaps = np.searchsorted(actual, expected, "right") - np.searchsorted(expected, expected, "right")
    assert abs(gaps).max() / len(x) < 0.035  # Kolmogorov and Smirnov's test, at a level of 1e-10.
