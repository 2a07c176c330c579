"""The wrapper under everything that autograd offers."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import ortgrad
from ortgrad.runtime.session import Session
from tests.eager_check import Lambda, assert_same, check, compare, pair, rand


def mlp():
    return nn.Sequential(nn.Linear(4, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 2), nn.Tanh())


def same_in_both(model, scenario, fallback="never"):
    """Run a scenario on the wrapped and the eager model, and compare all their results."""

    def run(candidate):
        torch.manual_seed(0)
        return scenario(candidate), [p.grad for p in candidate.parameters()]

    wrapped, eager = pair(model, fallback)
    assert_same(run(wrapped), run(eager), again=lambda: run(copy.deepcopy(eager)))


def test_several_forwards_then_accumulation_and_retain_graph():
    def scenario(model):
        losses = [model(rand(3, 4)).square().sum() for _ in range(3)]
        losses[1].backward(retain_graph=True)
        sum(losses).backward()
        with pytest.raises(RuntimeError, match="second time"):
            losses[0].backward()

    same_in_both(mlp(), scenario)


def test_a_steady_loop_takes_one_run_a_pass_and_any_change_is_still_right(monkeypatch):
    runs, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda *args: runs.append(1) or run(*args))

    def scenario(model):
        def step(scale=1.0, **settings):
            x = rand(3, 4)
            loss = model(x)
            return [grad(loss * scale, x, **settings), loss, x]

        results = [step() for _ in range(4)]
        runs.clear()
        results += [step()]
        assert len(runs) == 2 * isinstance(model, ortgrad.ORTModule)
        results += [step(scale) for scale in (0.25, 0.25, 0.25, 0.0, 1, 1)]
        *_, loss, x = step(retain_graph=True)
        results += [grad(loss, x), step(), step()]
        first, _, x = step(create_graph=True)
        results += [grad(first[0].sum(), x), step(), step()]
        sum(model(rand(3, 4)) for _ in range(3)).backward()
        return results

    same_in_both(nn.Sequential(mlp(), Lambda(torch.sum)), scenario)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.left, self.right = mlp(), nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        hidden = self.body(x)
        return self.left(hidden), (0 * self.right(hidden)).log(), hidden


def test_an_unused_output_gives_no_gradient_and_no_nan():
    same_in_both(TwoHeads(), lambda model: model(rand(3, 4))[0].sum().backward())


def test_gradient_penalty_and_third_derivative():
    def scenario(model):
        x = rand(3, 4)
        (first,) = grad(model(x * 2).square().sum(), x, create_graph=True)
        (second,) = grad(first.square().sum(), x, create_graph=True)
        (second.square().sum() + first.sum()).backward()
        return first, second, x.grad

    # Without LayerNorm, whose third derivative PyTorch takes with its statistics held fixed.
    same_in_both(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2), nn.Tanh()), scenario)


def test_gradient_penalty_of_a_cnn():
    def scenario(model):
        x = rand(2, 2, 6, 18)
        (slope,) = grad(model(x).sin().sum(), x, create_graph=True)
        (slope.flatten(1).norm(dim=1) - 1).square().mean().backward()

    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2), nn.LayerNorm(8)
    same_in_both(nn.Sequential(*layers), scenario)


@pytest.mark.usefixtures("either_kernels")
def test_second_derivatives_use_the_first_pass_s_dropout_mask():
    model = ortgrad.ORTModule(
        Lambda(lambda x: nn.functional.dropout(x, 0.5) ** 3), fallback="never"
    )
    x = torch.ones(50, requires_grad=True)
    y = model(x)
    (first,) = grad(y.sum(), x, create_graph=True)
    assert_same((first, grad(first.sum(), x)[0]), (3 * y, 6 * y))


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = mlp()

    def forward(self, x):
        x = x.detach().requires_grad_()
        return -grad(self.energy(x).sum(), x, create_graph=True)[0] * 2


def test_autograd_inside_forward():
    check(Forces(), rand(3, 4))


def test_autograd_inside_forward_for_an_argument_and_an_inner_value():
    def residual(x):
        hidden = x.sin()
        slopes = grad((hidden * x).exp().sum(), (x, hidden), create_graph=True)
        return slopes[0] ** 2 + slopes[1]

    check(residual, rand(5))


def test_the_gradient_at_a_returned_or_recorded_activation():
    def scenario(model):
        seen = []
        model.get_submodule("body.0").register_forward_hook(lambda _, args, y: seen.append(y))
        left, _, hidden = model(rand(3, 4))
        hidden.retain_grad()
        (at_activation,) = grad(left.sum(), seen, retain_graph=True)
        (left.square().sum() + hidden.sum()).backward()
        return at_activation, hidden.grad

    same_in_both(TwoHeads(), scenario)


def test_an_edit_of_a_saved_output_is_an_error():
    y = ortgrad.ORTModule(mlp(), fallback="never")(rand(3, 4))
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_edits_that_eager_allows_are_allowed():
    def scenario(model):
        start = rand(3, 4)
        x = start * 2
        x += model(x).relu_()
        x.sum().backward()
        return start.grad

    same_in_both(nn.Sequential(nn.ReLU(), nn.Linear(4, 4)), scenario)


def saved_bytes(function):
    sizes = {}

    def pack(tensor):
        sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = function()
    return sum(sizes.values()), result


def test_nothing_is_saved_without_gradients():
    model, x = ortgrad.ORTModule(mlp(), fallback="never"), rand(3, 4)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            size, y = saved_bytes(lambda: model(x))
        assert (size, y.requires_grad) == (0, False)
        assert_same(y, model.module(x))


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 256), nn.GELU(), nn.Linear(256, 4)) for _ in range(3)
        )

    def forward(self, x):
        for block in self.blocks:
            plain = self.reentrant is None
            x = x + (block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant))
        return x


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_inside_run_in_onnx_runtime_and_save_memory(reentrant):
    x = rand(500, 4)
    model, plain = check(Checkpointed(reentrant), x), check(Checkpointed(None), x)
    assert saved_bytes(lambda: model(x))[0] < saved_bytes(lambda: plain(x))[0] / 10


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.usefixtures("either_kernels")
def test_a_checkpoint_replays_dropout(reentrant, inside):
    def block(x):
        return nn.functional.dropout(x, 0.5).square()

    def run(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    model = ortgrad.ORTModule(
        Lambda((lambda x: run(block, x)) if inside else block), fallback="never"
    )
    x = torch.ones(100, requires_grad=True)
    y = model(x) if inside else run(model, x)
    y.sum().backward()
    assert_same(x.grad, 2 * y)


@pytest.mark.filterwarnings("ignore::ortgrad.FallbackWarning")
def test_backward_hooks():
    def scenario(model):
        seen = []
        model.get_parameter("0.weight").register_hook(lambda dy: dy * 2)
        model.get_submodule("3").register_full_backward_hook(lambda _, dx, dy: seen.append(dx[0]))
        model(rand(3, 4)).sum().backward()
        return seen

    same_in_both(mlp(), scenario, fallback="warn")


def test_a_dropped_graph_is_freed_without_the_collector():
    model = ortgrad.ORTModule(nn.Sequential(nn.ReLU(), nn.Linear(4, 4)), fallback="never")
    model(rand(3, 4) * 2)
    gc.disable()
    try:
        x = rand(3, 4) * 2
        x += model(x)
        alive = weakref.ref(x)
        del x
        assert alive() is None
    finally:
        gc.enable()


def sessions():
    while gc.collect():
        pass
    return sum(issubclass(type(thing), Session) for thing in gc.get_objects())


@pytest.mark.usefixtures("either_kernels")
def test_a_deleted_wrapper_frees_its_module_and_its_sessions():
    wrapped, eager = pair(mlp())
    compare(wrapped, eager, rand(3, 4))
    weight = weakref.ref(wrapped.module[0].weight)
    before = sessions()
    del wrapped
    assert sessions() == before - 2
    assert weight() is None
