"""The wrapper as a proxy for its module."""

import collections
import copy
import dataclasses
import io
import pickle
import threading

import pytest
import torch
from torch import nn

import ortgrad
from tests.eager_check import Lambda, assert_same, check, compare, pair, rand


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.unused = nn.Linear(2, 2)
        self.last.weight = self.first.weight
        self.register_buffer("scratch", torch.ones(4), persistent=False)
        self.scale = 1.0

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh()) * self.scale + self.scratch


def compilations(model):
    return len(model.report().graphs)


def test_it_shares_the_module_s_state_and_names():
    module = Net()
    model = ortgrad.ORTModule(module)
    assert model.module is module
    assert list(model.state_dict()) == list(module.state_dict())
    for kind in ("named_parameters", "named_buffers", "named_children"):
        ours, theirs = (dict(getattr(m, kind)()) for m in (model, module))
        assert {k: id(v) for k, v in ours.items()} == {k: id(v) for k, v in theirs.items()}


def test_attributes_are_forwarded():
    model = ortgrad.ORTModule(Net())
    model.scale, model.extra = 3.0, nn.Linear(1, 1)
    assert (model.module.scale, model.module.extra) == (3.0, model.extra)
    del model.extra
    assert not hasattr(model, "extra")
    assert model.eval() is model
    assert not (model.training or model.module.training or model.norm.training)


def test_unused_and_tied_parameters_in_both_modes():
    wrapped, eager = pair(Net())
    for training in (True, False, True):
        wrapped.train(training), eager.train(training)
        compare(wrapped, eager, rand(6, 4))
    assert wrapped.unused.weight.grad is None


def test_a_zero_derivative_gives_zeros_rather_than_none():
    model = nn.Sequential(nn.Linear(3, 3), Lambda(torch.round))
    assert not check(model, rand(2, 3)).module[0].weight.grad.any()


def test_sizes_change_without_a_compilation_for_each():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    wrapped, eager = pair(layer)
    for batch, length in ((2, 5), (3, 7), (4, 9), (7, 3), (5, 5)):
        compare(wrapped, eager, rand(batch, length, 8))
    assert compilations(wrapped) == 2


def test_nested_state_dict():
    wrapped, bare = (nn.Sequential(wrap(Net())) for wrap in (ortgrad.ORTModule, lambda m: m))
    assert list(wrapped.state_dict()) == list(bare.state_dict())
    wrapped.load_state_dict(bare.state_dict())
    assert_same(dict(wrapped.state_dict()), dict(bare.state_dict()))


CHANGES = {
    "attribute": lambda m: setattr(m, "scale", 2.5),
    "freeze": lambda m: m.first.requires_grad_(False),
    "child": lambda m: setattr(m, "norm", nn.Softplus()),
    "weights": lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}),
    "parameter": lambda m: setattr(m.last, "bias", nn.Parameter(torch.ones(4))),
    "hook": lambda m: m.last.register_forward_hook(lambda _, args, y: y * 2),
    "pre-hook": lambda m: m.register_forward_pre_hook(lambda _, args: args[0] + 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_the_next_call(change):
    wrapped, eager = pair(Net())
    compare(wrapped, eager, rand(6, 4))
    CHANGES[change](wrapped), CHANGES[change](eager)
    compare(wrapped, eager, rand(6, 4))
    wrapped.requires_grad_(), eager.requires_grad_()
    compare(wrapped, eager, rand(6, 4))


def test_a_change_of_type():
    wrapped, eager = pair(Net())
    compare(wrapped, eager, rand(6, 4))
    # Otherwise float32's rounding would be held to float64's tolerance.
    wrapped.load_state_dict(eager.state_dict())
    compare(wrapped.double(), eager.double(), rand(6, 4, dtype=torch.float64))
    compare(wrapped.to(torch.float32), eager.to(torch.float32), rand(6, 4))


def test_a_float_that_changes_at_each_step_compiles_twice():
    wrapped, eager = pair(Net())
    for step in range(5):
        wrapped.scale = eager.scale = 1 / (step + 2)
        compare(wrapped, eager, rand(6, 4))
    assert compilations(wrapped) == 2


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.last = 0, None
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.calls += 1
        self.last = x.sum()
        y = x * self.total.exp() * self.calls
        self.total += x.detach()
        return y


def test_side_effects_happen_at_each_call():
    wrapped, eager = pair(Counter())
    for _ in range(5):
        compare(wrapped, eager, rand(3))
    assert wrapped.calls == 5
    assert_same(wrapped.last, eager.last)
    assert compilations(wrapped) == 2


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    note: str


Pair = collections.namedtuple("Pair", "left right")


def test_arguments_and_results_of_any_shape():
    def function(batch, mode=None, *, weight, power):
        x, (y, nothing) = batch["x"], batch["rest"]
        value = (x * y * weight) ** power
        return {"r": Result(value, mode), "p": Pair(x, value.argmax()), "n": (nothing, len(x), 1.5)}

    wrapped, eager = pair(function)
    batch = {"x": rand(3), "rest": [rand(3), None]}
    actual = wrapped(batch, power=2, mode="a", weight=0.5)
    expected = eager(batch, "a", weight=0.5, power=2)
    assert actual["p"].left is batch["x"]
    assert (actual["r"].note, actual["n"]) == ("a", (None, 3, 1.5))
    assert_same((actual["r"].value, actual["p"].right), (expected["r"].value, expected["p"].right))


def test_an_empty_batch():
    layers = nn.Linear(4, 16), nn.ReLU(), nn.LayerNorm(16), nn.Linear(16, 2), nn.Softmax(1)
    check(nn.Sequential(*layers), rand(0, 4))


def saved_and_loaded(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_copies_are_independent(clone):
    wrapped, eager = pair(Net())
    compare(wrapped, eager, rand(6, 4))
    copied = clone(wrapped)
    nn.init.zeros_(wrapped.first.weight)
    assert isinstance(copied, ortgrad.ORTModule)
    assert next(copied.parameters()) is copied.module.first.weight
    compare(copied, eager, rand(6, 4))
    assert compilations(copied) == 1


def test_many_models_of_one_class():
    for width in range(2, 14):
        assert compilations(check(nn.Linear(width, 2), rand(3, width))) == 1


def test_a_wrapper_inside_a_wrapper():
    model = nn.Sequential(ortgrad.ORTModule(nn.Linear(3, 3)), nn.Tanh())
    x = rand(2, 3)
    assert_same(ortgrad.ORTModule(model, fallback="never")(x), model[0].module(x).tanh())


class WithMethods(Net):
    def loss(self, x):
        return self(x).square().mean() + self.forward(x).sum()

    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        return self


def test_custom_methods_reach_the_wrapped_forward():
    wrapped, eager = pair(WithMethods())
    wrapped.train(), eager.train()
    x = rand(6, 4)
    assert_same(wrapped.loss(x), eager.loss(x))
    assert compilations(wrapped) == 1
    assert not wrapped.norm.training


def test_items_of_a_sequential_can_be_replaced_and_deleted():
    wrapped, eager = pair(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)))
    compare(wrapped, eager, rand(3, 4))
    head = nn.Linear(4, 3)
    wrapped[-1], eager[-1] = head, copy.deepcopy(head)
    compare(wrapped, eager, rand(3, 4))
    del wrapped[1], eager[1]
    compare(wrapped, eager, rand(3, 4))


def test_calls_from_several_threads():
    wrapped, eager = pair(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
    inputs, results = [rand(size, 8) for size in (2, 3, 4, 5)], {}

    def work(x):
        for _ in range(20):
            results[len(x)] = torch.autograd.grad(wrapped(x).sum(), x)

    threads = [threading.Thread(target=work, args=(x,)) for x in inputs]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    for x in inputs:
        assert_same(results[len(x)], torch.autograd.grad(eager(x).sum(), x))


def test_bad_input_gives_eager_s_error_and_leaves_the_wrapper_usable():
    wrapped, eager = pair(nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4)))
    for bad in (torch.tensor([1, 5]), torch.tensor([1, -1]), torch.ones(2, 3, dtype=torch.long)):
        with pytest.raises((IndexError, RuntimeError)) as expected:
            eager(bad)
        with pytest.raises(expected.type) as actual:
            wrapped(bad)
        assert str(actual.value) == str(expected.value)
    compare(wrapped, eager, torch.tensor([1, 4]))


def test_an_interrupt_leaves_the_wrapper_usable(monkeypatch):
    from ortgrad.runtime.session import Session

    def interrupt(*_):
        raise KeyboardInterrupt

    wrapped, eager = pair(Net())
    for target in ("_open", "run"):  # While it compiles, and while it runs.
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Session, target, interrupt)
            wrapped(rand(6, 4))
    compare(wrapped, eager, rand(6, 4))


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        ortgrad.ORTModule(torch.relu)
    with pytest.raises(ValueError, match="fallback"):
        ortgrad.ORTModule(Net(), fallback="silently")


@pytest.mark.usefixtures("standard_kernels")
def test_deeply_nested_modules():
    model = nn.Linear(2, 2)
    for _ in range(45):
        model = nn.Sequential(model)
    check(model, rand(3, 2))
