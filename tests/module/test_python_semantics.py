"""Errors, replaced code and arithmetic mean what they do in Python."""

import contextlib
import math

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ortgrad
from ortgrad import dynamo_internals
from ortgrad.module import dynamo_patches
from tests.eager_check import Lambda, assert_same, check, rand

pytestmark = pytest.mark.filterwarnings("ignore::ortgrad.FallbackWarning")
GOOD, BAD = torch.tensor([0, 1]), torch.tensor([0, 9])


def same(make, scenario, fallback="warn"):
    results = []
    for wrap in (lambda m: ortgrad.ORTModule(m, fallback=fallback), lambda m: m):
        torch.manual_seed(0)
        results.append(scenario(wrap(make())))
    assert_same(*results)


class Risky(nn.Module):
    def __init__(self, body, risk):
        super().__init__()
        self.norm, self.body, self.risk, self.log = nn.BatchNorm1d(2), body, risk, []

    def forward(self, x, index):
        self.log.append(1)
        return self.body(self, self.norm(x), index)


def indexes(x, index):
    return x[index]


def factors(x, index):
    return x[:2] @ torch.linalg.cholesky(torch.diag(2.0 - index))


def catches(self, x, index):
    try:
        return self.risk(x, index)
    except (IndexError, RuntimeError):
        return x[:2] * 5


def suppresses(self, x, index):
    with contextlib.suppress(IndexError, RuntimeError):
        x = self.risk(x, index)
    return x


def cleans_up(self, x, index):
    try:
        with torch.no_grad():
            return self.risk(x, index)
    finally:
        self.log.append(2)


@contextlib.contextmanager
def translated():
    try:
        yield
    except (IndexError, RuntimeError) as error:
        raise KeyError from error


def translates(self, x, index):
    with translated():
        return self.risk(x, index)


def after_a_break(self, x, index):
    return catches(self, x if x.sum() > -99 else -x, index)


def good_and_bad(model):
    found = []
    for index in (BAD, GOOD, BAD):
        try:
            found.append(model(torch.randn(3, 2), index))
        except (LookupError, RuntimeError) as error:
            model.log.append(len(type(error).__name__))
    return found, torch.tensor(model.log), list(model.buffers())


@pytest.mark.parametrize("risk", [indexes, factors])
@pytest.mark.parametrize("body", [catches, suppresses, cleans_up, translates, after_a_break])
def test_the_users_code_sees_an_error_in_the_graph(body, risk):
    same(lambda: Risky(body, risk), good_and_bad)


def test_a_try_block_stays_whole_until_it_is_needed():
    model = ortgrad.ORTModule(Risky(catches, indexes), fallback="never")
    model(torch.randn(3, 2), GOOD)
    with pytest.raises(ortgrad.UnsupportedError, match="raised IndexError"):
        model(torch.randn(3, 2), BAD)


def modes():
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return (
        torch.is_grad_enabled(), torch.is_inference_mode_enabled(), depth,
        torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"),
        torch.is_autocast_cache_enabled(), torch.backends.cuda.flash_sdp_enabled(),
        torch.autograd.forward_ad._current_level, torch._C._are_functorch_transforms_active(),
    )  # fmt: skip


def under(context):
    def function(x):
        with context():
            return torch.linalg.cholesky(x)

    return function


@pytest.mark.parametrize(
    "function",
    [
        under(lambda: torch.no_grad()),
        under(lambda: torch.inference_mode()),
        under(lambda: torch.autocast("cpu", torch.float16, cache_enabled=False)),
        under(lambda: sdpa_kernel(SDPBackend.MATH)),
        under(lambda: torch.autograd.forward_ad.dual_level()),
        lambda x: torch.vmap(under(lambda: torch.autocast("cpu")))(x[None]),
        lambda x: torch.func.grad(lambda x: torch.linalg.cholesky(x).sum())(x),
    ],
)
def test_an_error_leaves_no_mode_on(function):
    model, before = ortgrad.ORTModule(Lambda(function)), modes()
    for _ in range(2):
        with pytest.raises(torch.linalg.LinAlgError):
            model(-torch.eye(2))
        assert modes() == before


class Sum(nn.ModuleList):
    def forward(self, x):
        return sum(layer(x) for layer in self)


def family():
    class Base(nn.Module):
        def forward(self, x):
            return self.helper(x) + self.fixed(x) + self.amount + self.shared(x)

        def helper(self, x):
            return x.sin()

        @staticmethod
        def fixed(x):
            return x * 2

        @classmethod
        def shared(cls, x):
            return x.abs()

        @property
        def amount(self):
            return 1

    class Child(Base):
        pass

    class Middle(Base):
        pass

    class Last(Middle):
        def forward(self, x):
            return super().forward(x)

    return Sum([Base(), Child(), Last(), nn.Tanh()])


def other(self, x):
    return x * 9


CHANGES = {
    "forward": lambda put, net: put(type(net[0]), "forward", other),
    "override": lambda put, net: put(type(net[1]), "forward", other),
    "call": lambda put, net: put(type(net[1]), "__call__", other),
    "helper": lambda put, net: put(type(net[0]), "helper", other),
    "helper's override": lambda put, net: put(type(net[1]), "helper", other),
    "instance": lambda put, net: put(net[1], "helper", torch.cos),
    "static": lambda put, net: put(type(net[0]), "fixed", staticmethod(torch.cos)),
    "static override": lambda put, net: put(type(net[1]), "fixed", staticmethod(torch.cos)),
    "property": lambda put, net: put(type(net[0]), "amount", property(lambda _: -2)),
    "classmethod": lambda put, net: put(type(net[0]), "shared", classmethod(other)),
    "super": lambda put, net: put(type(net[2]).__base__, "forward", other),
    "tensor": lambda put, net: put(torch.Tensor, "abs", lambda x: x * 9),
    "layer": lambda put, net: put(nn.Tanh, "forward", other),
    "function": lambda put, net: put(torch, "tanh", torch.cos),
}


def test_replaced_code_takes_effect():
    net, x = family(), torch.randn(3)
    model = ortgrad.ORTModule(net, fallback="never")
    for change in CHANGES.values():
        assert_same(model(x), net(x))
        with pytest.MonkeyPatch.context() as patch:
            change(patch.setattr, net)
            assert_same(model(x), net(x))


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize(
    ("kind", "hook"),
    [
        ("forward", lambda layer, args, y: y + 5),
        ("forward_pre", lambda layer, args: args[0] * 2),
        ("full_backward", lambda layer, dx, dy: (dx[0] * 2,)),
    ],
)
def test_a_global_hook_runs_once_for_each_module(kind, hook):
    def scenario(model):
        def step():
            y = model(x := rand(3))
            return y, torch.autograd.grad(y.sum(), x)

        first = step()
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(hook):
            second = step()
        return first, second, step()

    same(lambda: nn.Sequential(nn.Tanh()), scenario)


@pytest.mark.parametrize(
    "number",
    [
        lambda n: round(n, -1) + round(n / 8, 2),
        lambda n: n // 0.1 + n % 0.7,
        lambda n: n // 4 // -2,
        lambda n: int(n * 0.1 * 3 * 10) + math.ceil((n * 0.1 + 0.2) * 10),
        lambda n: 2 if n * 0.1 + n * 0.2 > n * 0.3 else 3,
    ],
)
def test_arithmetic_on_a_size_is_pythons(number):
    def scenario(model):
        return [model(torch.ones(n, dtype=torch.float64)) for n in (12, 17, 7, 10)]

    same(lambda: Lambda(lambda x: x * number(len(x))), scenario, "never")


def test_ordinary_arithmetic_leaves_a_size_symbolic():
    def function(x):
        n = len(x)
        return x[: int(n * 0.5)] * n**-0.5 / math.sqrt(n) + math.ceil(n / 4) + n // 3 + round(n / 2)

    model = ortgrad.ORTModule(Lambda(function), fallback="never")
    for n in (8, 9, 11, 13):
        assert_same(model(x := torch.randn(n)), function(x))
    assert len(model.report().graphs) == 2


def test_dynamo_is_left_as_it_was():
    def present():
        found = {}
        for path in (path for group in dynamo_patches._GROUPS.values() for path in group):
            try:
                found[path] = getattr(*dynamo_internals.locate(path))
            except LookupError:
                assert path in dynamo_patches._OPTIONAL
        return found

    before = present()
    check(torch.sin, rand(3))
    assert present() == before


def test_a_missing_private_name_disables_only_its_own_patch(monkeypatch):
    monkeypatch.setitem(dynamo_patches._GROUPS, "a novelty", {"utils:gone": print})
    monkeypatch.setattr(dynamo_patches, "_warned", set())
    with pytest.warns(RuntimeWarning, match="utils.gone, so a novelty"):
        check(torch.sin, rand(3))
