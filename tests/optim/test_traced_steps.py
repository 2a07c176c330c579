"""Traced optimizers in `TrainStep` and in training files, against their own steps in eager."""

import copy
import math
import random
import signal

import pytest
import torch
from torch import nn, optim

import ortgrad
from ortgrad.runtime.session import Session
from tests.eager_check import assert_same
from tests.export.hosts import Net, Training, batch, eager_step
from tests.export.test_onnx_training import Twin, as_model
from tests.module.test_train_step import Pair
from tests.optim.optimizers import Lion, cases, grouped


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def one_cycle(optimizer):
    """A scheduler that also changes the momentum or the first beta, if there is one."""
    cycles = bool(optimizer.defaults.get("momentum") or "betas" in optimizer.defaults)
    return optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=51, cycle_momentum=cycles)


def swap_states(pair):
    states = [copy.deepcopy(optimizer.state_dict()) for optimizer in pair.optimizers]
    for optimizer, state in zip(pair.optimizers, reversed(states), strict=True):
        optimizer.load_state_dict(state)


@pytest.mark.parametrize("name", cases("radam", "normalized"))
def test_fifty_steps_equal_the_optimizers_own(name):
    pair = Pair(Net(), lambda net: grouped(name, net), 0.5 if len(name) % 2 else None)
    schedules = list(map(one_cycle, pair.optimizers))
    for step in range(50):
        pair.step()
        for schedule in schedules:
            schedule.step()
        if step == 25:  # Each continues from the other's `state_dict`.
            swap_states(pair)
        if step == 3:
            kernels = len(pair.train.report().graphs[0].kernels)
    pair.check()
    # The schedule causes no recompilation.
    assert len(pair.train.report().graphs[0].kernels) <= kernels
    assert all(p.grad is None for p in pair.nets[0].parameters())


@pytest.mark.parametrize("name", cases("legacy"))
def test_fifty_steps_pass_between_a_file_and_pytorch(name, tmp_path):
    net = Net()
    eager = copy.deepcopy(net)
    ours, theirs = grouped(name, net), grouped(name, eager)
    for folder, steps in (("fresh", 20), ("resumed", 30)):
        ortgrad.export_training(net, batch(), tmp_path / folder, optimizer=ours, max_grad_norm=2)
        files = Training(tmp_path / folder)
        for step in range(steps):
            data = batch(5 + step % 4)
            expected = eager_step(eager, theirs, *data.values(), max_grad_norm=2)
            assert_same(files.step(**data), expected)
            theirs.param_groups[0]["lr"] *= 0.95
            files.state["optimizer.lr.0"] *= 0.95
        ours = grouped(name, net)
        ortgrad.load_state(net, files.state, optimizer=ours)
        assert_same(net.state_dict(), eager.state_dict())
        assert_same(
            *({i: s for i, s in x.state_dict()["state"].items() if s} for x in (ours, theirs))
        )


def muon_and_adamw(net, **options):
    matrices, rest = ([p for p in net.parameters() if (p.dim() == 2) == x] for x in (True, False))
    return [optim.Muon(matrices, lr=0.02, **options), optim.AdamW(rest)]


MUON = [
    {},
    pytest.param({"nesterov": False, "ns_steps": 3, "weight_decay": 0}, marks=pytest.mark.slow),
    pytest.param({"adjust_lr_fn": "match_rms_adamw", "momentum": 0.8}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("options", MUON)
def test_muon_beside_adamw(options, in_file, tmp_path):
    """Muon rounds to bfloat16, which would magnify any drift. So each step starts from eager's."""
    net = Net()
    eager = copy.deepcopy(net)
    ours, theirs = (muon_and_adamw(x, **options) for x in (net, eager))
    if in_file:
        ortgrad.export_training(net, batch(), tmp_path, optimizer=ours, max_grad_norm=0.5)
        files = Training(tmp_path)
    step = files.step if in_file else ortgrad.TrainStep(net, ours, max_grad_norm=0.5)
    differences = []
    for count in range(50):
        if count == 25 and not in_file:  # New optimizers continue from eager's `state_dict`.
            ours = muon_and_adamw(net, **options)
            for new, old in zip(ours, theirs, strict=True):
                new.load_state_dict(copy.deepcopy(old.state_dict()))
            step = ortgrad.TrainStep(net, ours, max_grad_norm=0.5)
        data, start = batch(), copy.deepcopy(eager.state_dict())
        eager.zero_grad()
        (loss := eager(**data)).backward()
        nn.utils.clip_grad_norm_(eager.parameters(), 0.5)
        for optimizer in theirs:
            optimizer.step()
        assert_same(step(**data), loss.detach())
        for name, p in eager.named_parameters():
            own = torch.from_numpy(files.state[name]) if in_file else net.get_parameter(name).data
            if p.dim() == 2:
                differences.append(((own - p).norm() / (p - start[name]).norm()).item())
                own.copy_(p.data)
            assert_same(own, p.data)
    differences.sort()
    assert differences[90] < 1e-4
    assert differences[-1] < 0.05  # A gradient lay on the edge between two bfloat16 numbers.


@pytest.mark.parametrize("kernels", [pytest.param("generated", marks=pytest.mark.slow), "standard"])
def test_changes_between_steps_take_effect(kernels):
    net = Net()
    net.head.requires_grad_(False)
    net.head.weight.data = net.head.weight.data.T.contiguous().T
    pair = Pair(net, lambda net: optim.RMSprop(net.parameters(), eps=1e-3), kernels=kernels)
    for change in (
        lambda net, _: net.head.requires_grad_(True),
        lambda _, x: x.param_groups[0].update(weight_decay=0.1, lr=0),
        lambda _, x: x.param_groups[0].update(weight_decay=0.0, lr=0.02, maximize=True),
        lambda _, x: x.state.clear(),
    ):
        pair.step()
        pair.both(change)
        pair.step()
    pair.check()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("kind", [optim.NAdam, optim.Adafactor, Lion])
def test_other_types(kind, dtype):
    class Linear(nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.scale = (nn.Parameter(torch.randn(x, dtype=dtype)) for x in [(3, 4), ()])

        def forward(self, x):
            return (self.w * x).sum() + self.scale

    pair = Pair(Linear(), lambda net: kind(net.parameters(), lr=0.05))
    for _ in range(4):
        x = torch.randn(3, 4, dtype=dtype)
        pair.train(x)
        eager_step(pair.nets[1], pair.optimizers[1], x)
    pair.check()


DECAY = 0.1


class Configured(Lion):
    gain = 1.0

    def __init__(self, params, lr):
        self.weights = list(params)
        super().__init__(self.weights, lr)

    @torch.no_grad()
    def step(self):
        self.calls = getattr(self, "calls", 0) + 1
        (group,) = self.param_groups
        for p in self.weights:
            p.sub_(group["lr"] * (self.gain * p.grad + DECAY * p) / self.calls)


def test_attributes_and_globals_stay_live(monkeypatch):
    pair = Pair(Net(), lambda net: Configured(net.head.parameters(), lr=0.1), kernels="standard")
    for change in (
        lambda: monkeypatch.setitem(globals(), "DECAY", 0.5),
        lambda: monkeypatch.setattr(Configured, "gain", 2.0),
        lambda: pair.both(lambda _, optimizer: setattr(optimizer, "calls", 1)),
    ):
        pair.step()
        change()
        pair.step()
    pair.check()
    assert pair.optimizers[0].calls == pair.optimizers[1].calls == 2
    assert globals()["math"] is math
    assert "min" not in globals()


OUTSIDE, CALLS = torch.ones(()), [0]


class Knob:
    scale = 1.0


class Turned(optim.SGD):
    knob = Knob()

    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                p.data.sub_(p.grad * self.knob.scale, alpha=0.01)


def test_a_number_in_another_object_stays_live(monkeypatch):
    pair = Pair(Net(), lambda net: Turned(net.parameters()), None)
    for scale in (1.0, 3.0):
        monkeypatch.setattr(Turned.knob, "scale", scale)
        pair.step()
    pair.check()


UNTRACEABLE = {
    "random numbers": lambda self, p: p.add_(torch.randn_like(p)),
    "draws random": lambda self, p: p.mul_(random.random()),
    "calls numpy": lambda self, p: p.grad.numpy(),
    "calls linalg_eig": lambda self, p: torch.linalg.eig(p.grad.outer(p.grad)),
    "not the optimizer's": lambda self, p: p.mul_(OUTSIDE),
    "changes `CALLS`": lambda self, p: CALLS.append(1),
    "`self.inner`, which is a SGD": lambda self, p: self.inner.step(),
    "`self.log` longer": lambda self, p: self.log.append(p.grad.norm()),
    "needs the value": lambda self, p: p.mul_(round(p.grad.sum().item())),
    "over 16 ways": lambda self, p: [p.mul_(2) for i in range(5) if p.grad.sum() > i],
    "shares memory": lambda self, p: self.state[p].update(last=p.data),
    "KeyError": lambda self, p: self.state[p]["absent"],
}


@pytest.mark.parametrize("message", UNTRACEABLE)
def test_a_step_that_cannot_be_traced_is_refused(message):
    class Odd(Lion):
        @torch.no_grad()
        def step(self):
            self.function(self, self.param_groups[0]["params"][0])

    net = Net()
    before, optimizer = copy.deepcopy(net.state_dict()), Odd([net.head.bias])
    vars(optimizer).update(function=UNTRACEABLE[message], inner=optim.SGD([net.unused]), log=[])
    with pytest.raises(ortgrad.UnsupportedError, match=f"Odd.*{message}.*ORTModule"):
        ortgrad.TrainStep(net, optimizer)
    assert_same(net.state_dict(), before)
    assert not (optimizer.state or optimizer.log)


def test_a_wrapper_is_refused_and_its_optimizer_left_alone():
    class Wrapper(optim.Optimizer):
        def __init__(self, inner):
            self.inner = inner

        param_groups = property(
            lambda self: self.inner.param_groups, lambda self, x: self.inner.param_groups.clear()
        )

    net = Net()
    inner = optim.SGD(net.parameters())
    with pytest.raises(ortgrad.UnsupportedError, match=r"Wrapper.*another object"):
        ortgrad.TrainStep(net, Wrapper(inner))
    with pytest.raises(ortgrad.OrtgradError, match="in two of the optimizers"):
        ortgrad.TrainStep(net, [inner, optim.Adam([net.unused])])
    assert inner.param_groups


def test_an_interrupt_waits_for_the_whole_update(monkeypatch):
    pair = Pair(Net(), lambda net: optim.Adagrad(net.parameters()), kernels="standard")
    pair.step()
    run, calls = Session.run, []

    def interrupted(*args):
        calls.append(signal.raise_signal(signal.SIGINT) if len(calls) == 2 else None)
        return run(*args)

    monkeypatch.setattr(Session, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pair.step()
    pair.check()


def test_an_onnx_model_takes_them_by_name(tmp_path):
    eager = Twin()
    groups = [{"name": "Adafactor", "params": "w*"}, {"name": "rprop", "lr": 0.002}]
    ortgrad.export_training(as_model(eager), None, tmp_path, optimizer=groups, loss="mse")
    files = Training(tmp_path)
    optimizers = (
        optim.Adafactor([eager.w1, eager.w2]),
        optim.Rprop([eager.scale, eager.shift, eager.b2], 0.002),
    )
    for _ in range(5):
        x, target = torch.randn(6, 5), torch.randn(6, 3)
        eager.zero_grad()
        (loss := nn.functional.mse_loss(eager(x), target)).backward()
        for optimizer in optimizers:
            optimizer.step()
        assert_same(files.step(x=x, target=target), loss.detach())
    for options, message in (
        ({"name": "muon"}, "muon cannot train these weights.*2D"),
        ({"name": "rmsprop", "momentun": 1}, "no option 'momentun'.*'momentum'"),
        ({"name": "rmsprop", "lr": -1}, "Invalid learning rate"),
    ):
        with pytest.raises(ortgrad.OrtgradError, match=message):
            ortgrad.export_training(as_model(eager), None, tmp_path, optimizer=options, loss="mse")
