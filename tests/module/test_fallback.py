"""What cannot run in ONNX Runtime runs in PyTorch, and the user is told."""

import inspect
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import ortgrad
import ortgrad.gradients
from ortgrad.autodiff import registry
from tests.eager_check import Lambda, assert_same, check, compare, pair, rand
from tests.profiling import heavy_operators


@torch.library.custom_op("ortgrad_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda ctx, dy: dy * 2)


class Sandwich(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.last(twice(self.first(x)))


LINE = f"test_fallback.py:{inspect.getsourcelines(Sandwich.forward)[1] + 1}"


def test_one_warning_names_the_operator_and_the_line():
    wrapped, eager = pair(Sandwich(), "warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (3, 3, 5):
            compare(wrapped, eager, rand(rows, 4))
    (message,) = [str(w.message) for w in caught if w.category is ortgrad.FallbackWarning]
    assert "twice" in message
    assert LINE in message
    assert "twice" in str(wrapped.report())
    assert not heavy_operators(lambda: wrapped(rand(5, 4)).sum().backward())


def test_never_raises_at_every_call():
    model = ortgrad.ORTModule(Sandwich(), fallback="never")
    for _ in range(2):
        with pytest.raises(ortgrad.UnsupportedError, match=f"twice.*{LINE}.*fallback="):
            model(rand(3, 4))


def test_a_missing_template_falls_back(monkeypatch):
    monkeypatch.delitem(registry._templates, ("", "Cos"))
    with pytest.warns(ortgrad.FallbackWarning, match="cos.*no gradient is registered for Cos"):
        check(lambda x: x.exp().cos().exp(), rand(3), fallback="warn")
    check(lambda x: x * x.detach().cos(), rand(3))


def test_a_user_s_template_is_used(monkeypatch):
    monkeypatch.setitem(registry._templates, ("", "Floor"), {})
    ortgrad.register_gradient("Floor")(lambda op, node, dy: dy)
    x = rand(3)
    ortgrad.ORTModule(Lambda(torch.floor), fallback="never")(x).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def branching(x):
    hidden = x.exp()
    return hidden.sin() if hidden.sum() > 4 else hidden.cos()


def test_a_branch_on_data():
    wrapped, eager = pair(branching, "warn")
    with pytest.warns(ortgrad.FallbackWarning, match=r"test_fallback\.py.*breaks the captured"):
        compare(wrapped, eager, torch.ones(3, requires_grad=True))
    compare(wrapped, eager, torch.zeros(3, requires_grad=True))
    with pytest.raises(ortgrad.UnsupportedError, match="breaks the captured graph"):
        check(branching, rand(3))


def test_a_break_inside_a_loop_leaves_the_other_layers_in_onnx_runtime():
    wrapped, eager = pair(
        nn.Sequential(nn.Linear(3, 3), Lambda(branching), nn.Linear(3, 2)), "warn"
    )
    x = rand(4, 3)
    with pytest.warns(ortgrad.FallbackWarning, match="breaks the captured graph"):
        compare(wrapped, eager, x)
    assert not heavy_operators(lambda: wrapped(x).sum().backward())


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.cell, self.last = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2)

    def over_time(self, x):
        state = x[0]
        for t in range(1, len(x)):
            state = self.cell(state).tanh() + x[t]
        return state

    def forward(self, x):
        return self.last(self.over_time(self.first(x)))


@pytest.mark.usefixtures("standard_kernels")
def test_a_loop_over_time_is_not_compiled_for_every_length():
    wrapped, eager = pair(Unrolled(), "warn")

    def graphs_after(lengths):
        for length in lengths:
            compare(wrapped, eager, rand(length, 2, 3))
        return len(wrapped.report().graphs)

    with pytest.warns(ortgrad.FallbackWarning, match=r"test_fallback\.py.*for each length"):
        count = graphs_after(range(2, 10))
    assert graphs_after(range(10, 16)) == count
    assert not heavy_operators(lambda: wrapped(rand(16, 2, 3)).sum().backward())


def test_light_work_between_breaks_is_not_compiled_for_each_signature():
    def area(boxes):
        return (boxes[:, 2:] - boxes[:, :2]).prod(1)

    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 4)

        def forward(self, x, targets):
            total = 0
            for boxes in targets:
                total += area(boxes).tolist()[0]
            return self.head(x) * total

    wrapped, eager = pair(Detector(), "warn")

    def graphs_after(*counts):
        for count in counts:
            compare(wrapped, eager, rand(3, 4), [torch.rand(count, 4)])
        return len(wrapped.report().graphs)

    with pytest.warns(ortgrad.FallbackWarning, match="breaks the captured graph"):
        count = graphs_after(2)
    assert graphs_after(3, 1, 5) == count
    assert "does little arithmetic" in str(wrapped.report())


def test_the_share_of_the_arithmetic_is_reported():
    def report_and_warning(middle):
        model = nn.Sequential(nn.Linear(64, 192), middle, nn.Linear(64, 2))
        with pytest.warns(ortgrad.FallbackWarning) as caught:
            report = check(model, rand(32, 64), fallback="warn").report()
        assert caught[0].filename.endswith("eager_check.py")
        return report, str(caught[0].message)

    report, warning = report_and_warning(Lambda(lambda x: twice(x)[:, :64]))
    assert report.runtime_share == pytest.approx(1 - 1 / 64, abs=0.01)
    assert f"does {int(100 * report.runtime_share)}% of this call's arithmetic" in warning
    weight = torch.randn(192, 64)
    report, warning = report_and_warning(Lambda(torch.compiler.disable(lambda x: x @ weight)))
    assert report.runtime_share == pytest.approx(0.5, abs=0.01)
    assert "does 50% of this call's arithmetic" in warning
    assert "does 50% of the arithmetic" in str(report)


def test_shapes_that_depend_on_data():
    wrapped, eager = pair(lambda x: x.exp().sum() * (x > 0).unique(dim=0).sum(), "warn")
    with pytest.warns(ortgrad.FallbackWarning, match="depends on the data"):
        compare(wrapped, eager, torch.tensor([[1.0], [1], [2]], requires_grad=True))
    compare(wrapped, eager, torch.tensor([[-1.0], [-1], [2]], requires_grad=True))


@pytest.mark.parametrize(
    "transformed",
    [
        lambda x: torch.vmap(torch.mul)(x, x.sin()),
        torch.func.grad(lambda x: x.sin().square().sum()),
        torch.vmap(torch.func.grad(lambda x: x.cos().prod())),
        lambda x: torch.func.jvp(torch.sin, (x,), (x.cos(),))[1],
    ],
    ids=["vmap", "grad", "nested", "jvp"],
)
def test_only_the_inside_of_a_function_transform_stays_in_pytorch(transformed):
    model, x = nn.Sequential(nn.Linear(4, 4), Lambda(transformed), nn.Linear(4, 2)), rand(3, 4)
    with pytest.warns(ortgrad.FallbackWarning, match=r"torch\.func"):
        wrapped = check(model, x, fallback="warn")
    assert not heavy_operators(lambda: wrapped(x).sum().backward())


def test_an_edit_behind_autograd_s_back_keeps_eager_s_gradient():
    def function(x):
        y = x.sigmoid()
        y.data.round_()
        return y * 2

    with pytest.warns(ortgrad.FallbackWarning, match=r"\.data"):
        check(function, rand(5), fallback="warn")


def test_forward_mode_stays_in_pytorch():
    wrapped, eager = pair(torch.sin, "warn")
    x = torch.ones(3)
    wrapped(x)
    with forward_ad.dual_level(), pytest.warns(ortgrad.FallbackWarning, match="forward-mode"):
        dual = forward_ad.make_dual(x, x)
        assert_same(*(forward_ad.unpack_dual(model(dual)).tangent for model in (wrapped, eager)))


def test_batched_cotangents_are_refused():
    with pytest.raises(ortgrad.UnsupportedError, match="vectorize=False"):
        torch.autograd.functional.jacobian(pair(torch.sin)[0], torch.ones(3), vectorize=True)


def test_a_call_that_dynamo_skips_is_reported():
    model = ortgrad.ORTModule(nn.Linear(4, 4))
    with FlopCounterMode(display=False), pytest.warns(ortgrad.FallbackWarning, match="mode"):
        model(rand(3, 4))


def test_the_torch_compile_backend():
    model, x = Sandwich(), rand(3, 4)
    with pytest.warns(ortgrad.FallbackWarning, match="twice"):
        y = torch.compile(model, backend="ortgrad")(x)
    assert_same(
        (y, torch.autograd.grad(y.sum(), x)), (model(x), torch.autograd.grad(model(x).sum(), x))
    )
    with pytest.raises(ortgrad.UnsupportedError, match="twice"):
        torch.compile(model, backend="ortgrad", options={"fallback": "never"})(x)


def test_the_torch_compile_backend_with_dynamic_sizes():
    model = nn.Sequential(nn.Conv1d(2, 4, 3, 2), nn.GroupNorm(2, 4), nn.Dropout(0), nn.Flatten())
    compiled = torch.compile(model, backend="ortgrad", dynamic=True, fullgraph=True)
    for shape in ((3, 2, 9), (5, 2, 14)):
        x = rand(*shape)
        assert_same(*(torch.autograd.grad(m(x).sin().sum(), x) for m in (compiled, model)))
