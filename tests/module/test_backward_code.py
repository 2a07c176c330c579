"""Custom Functions and hooks run as they were written."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import ortgrad
from tests.eager_check import Lambda, assert_same, check, rand

pytestmark = pytest.mark.filterwarnings("ignore::ortgrad.FallbackWarning")


def same(make, scenario, fallback="warn"):
    results = []
    for wrap in (lambda m: ortgrad.ORTModule(m, fallback=fallback), lambda m: m):
        torch.manual_seed(0)
        results.append(scenario(wrap(make())))
    assert_same(*results)


class Cube(torch.autograd.Function):
    scale = 1.0

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, dy):
        return 3 * dy * ctx.saved_tensors[0] ** 2 * Cube.scale


class Odd(torch.autograd.Function):
    """Its custom derivative rules differ from those that its forward implies."""

    @staticmethod
    def forward(x):
        return x * 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, dy):
        return dy * 3

    @staticmethod
    def jvp(ctx, dx):
        return dx * 5

    @staticmethod
    def vmap(info, dims, x):
        return x * 7, dims[0]


def second_derivative(model):
    x = torch.linspace(1, 2, 3, requires_grad=True)
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope, torch.autograd.grad(slope.sum(), x)


def cubic(x):
    return Cube.apply(x.sin()) + x * x


@pytest.mark.parametrize("function", [cubic, lambda x: checkpoint(cubic, x, use_reentrant=False)])
def test_a_function_has_a_second_derivative(function):
    same(lambda: Lambda(function), second_derivative)


def test_a_function_has_a_second_derivative_under_torch_compile():
    class Plain(Cube):
        @staticmethod
        def backward(ctx, dy):
            return 3 * dy * ctx.saved_tensors[0] ** 2

    def function(x):
        return Plain.apply(x) + x * x

    with pytest.warns(ortgrad.FallbackWarning, match="custom autograd.Function"):
        actual = second_derivative(torch.compile(function, backend="ortgrad"))
    assert_same(actual, second_derivative(function))


def test_a_function_is_refused_by_name():
    with pytest.raises(ortgrad.UnsupportedError, match=r"backward_code.py.*autograd.Function"):
        ortgrad.ORTModule(Lambda(cubic), fallback="never")(rand(3))


def test_a_backward_reads_python_values_when_it_runs(monkeypatch):
    def scenario(model):
        monkeypatch.setattr(Cube, "scale", 1.0)
        y = model(x := rand(3))
        Cube.scale = 0.5
        return torch.autograd.grad(y.sum(), x)

    same(lambda: Lambda(cubic), scenario)


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f)(x),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "dual": tangent,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.sampled(1)
def test_a_function_keeps_its_rules_under_a_transform(transform):
    def function(x):
        return Odd.apply(x.sin())

    x = torch.randn(3)
    same(lambda: Lambda(lambda x: transform(function, x)), lambda model: model(x))
    same(lambda: Lambda(function), lambda model: (model(x), transform(model, x)))


def test_a_function_with_nothing_to_differentiate_stays_in_the_graph():
    weight = rand(3)

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * weight + torch.is_grad_enabled()

    check(lambda x, y: Scale.apply(x) * y, torch.randn(3), rand(3))
    assert weight.grad is None


class Hooked(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.weight, self.body, self.scale, self.seen = nn.Parameter(torch.randn(3)), body, 1.0, []

    def forward(self, x):
        return self.body(self, x, x * self.weight)

    def hook(self, dy):
        self.seen.append(dy.clone())
        return dy * self.scale if dy.sum() != 0 else None


def closure(self, x, h):
    factor = 2
    h.register_hook(lambda dy: dy * self.scale * factor * x)
    factor = 3
    return h.sin()


def edited_later(self, x, h):
    h.register_hook(self.hook)
    x.register_hook(self.hook)
    return h.mul_(3).relu_().sin()


def removed(self, x, h):
    h.register_hook(self.hook).remove()
    self.weight.register_hook(self.hook).remove()
    return h.sin()


def in_order(self, x, h):
    h.register_hook(lambda dy: dy + 1)
    h.register_hook(self.hook)
    return h.sin() * h


def removes_itself(self, x, h):
    def once(dy):
        handle.remove()
        return -dy

    handle = h.register_hook(once)
    return h.sin()


def accumulated(self, x, h):
    self.weight.register_post_accumulate_grad_hook(lambda p: self.seen.append(p.grad.clone()))
    return h.sin()


def differentiates(self, x, h):
    handle = h.register_hook(self.hook)
    (slope,) = torch.autograd.grad(h.sin().sum(), x, create_graph=True)
    handle.remove()
    return slope * h


def checkpointed(self, x, h):
    return checkpoint(lambda h: closure(self, x, h * 2), h, use_reentrant=False)


def two_steps(model):
    found = []
    for scale in (0.5, 4.0):
        y = model(x := rand(3))
        model.scale = scale
        y.sum().backward(retain_graph=True)
        y.sum().backward()
        found += [y, x.grad]
    return found, model.seen, model.weight.grad, len(model.weight._backward_hooks or ())


@pytest.mark.parametrize(
    "body", [closure, edited_later, removed, in_order, removes_itself, accumulated]
)
def test_a_tensor_hook_runs_as_written_in_a_whole_graph(body):
    same(lambda: Hooked(body), two_steps, "never")


@pytest.mark.parametrize("body", [differentiates, checkpointed])
def test_a_tensor_hook_that_needs_a_break(body):
    same(lambda: Hooked(body), two_steps)


def test_a_handle_outlives_the_call():
    def body(self, x, h):
        self.handle = h.register_hook(self.hook)
        return h.sin()

    def scenario(model):
        y = model(rand(3))
        model.handle.remove()
        y.sum().backward()
        return model.seen

    same(lambda: Hooked(body), scenario, "never")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["full_backward", "full_backward_pre", "backward"])
def test_a_module_hook_comes_and_goes(kind):
    def scenario(model):
        seen, x = [], rand(2, 3)
        model(x).sum().backward()
        register = getattr(model[1], f"register_{kind}_hook")
        with register(lambda _, *gradients: seen.append(gradients)):
            model(x).sum().backward()
        model(x).sum().backward()
        return seen, x.grad

    same(lambda: nn.Sequential(nn.Tanh(), nn.Linear(3, 4), nn.Tanh()), scenario)
