"""Optimizers whose steps are traced: `torch.optim`'s, and some in the style of other libraries."""

import functools
import math

import pytest
import torch
from torch import optim


class Lion(optim.Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.99), weight_decay=0.1):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def members(self):
        for group in self.param_groups:
            yield from ((group, p, self.state[p]) for p in group["params"] if p.grad is not None)

    @torch.no_grad()
    def step(self):
        for group, p, state in self.members():
            if not state:
                state["exp_avg"] = torch.zeros_like(p)
            beta1, beta2 = group["betas"]
            p.mul_(1 - group["lr"] * group["weight_decay"])
            p.add_(torch.sign(state["exp_avg"] * beta1 + p.grad * (1 - beta1)), alpha=-group["lr"])
            state["exp_avg"].mul_(beta2).add_(p.grad, alpha=1 - beta2)


class Legacy(Lion):
    """It counts in Python, branches on the count, uses `math`, and goes through `.data`."""

    def step(self):
        for group, p, state in self.members():
            if len(state) == 0:
                state["step"], state["squares"] = 0, torch.ones_like(p.data)
            state["step"] += 1
            beta = group["betas"][1]
            state["squares"] = beta * state["squares"] + (1 - beta) * p.grad.data**2
            rate = min(float(group["lr"]), 1 / math.sqrt(state["step"]))
            if state["step"] % 3 == 0:
                p.data = p.data - rate * p.grad
            else:
                p.data.addcdiv_(p.grad, state["squares"].sqrt(), value=-rate)


class Normalized(Lion):
    """Each parameter's step depends on the others', and it counts in its groups."""

    @torch.no_grad()
    def step(self):
        norm = math.sqrt(sum(p.grad.square().sum().item() for _, p, _ in self.members()))
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            live = [p for p in group["params"] if p.grad is not None]
            rate = group["lr"] / max(norm, 0.5) / group["count"] ** 0.5
            torch._foreach_add_(live, [p.grad for p in live], alpha=-rate)


class Cautious(Lion):
    """One parameter's gradient decides a branch for all."""

    @torch.no_grad()
    def step(self):
        live = [(group, p) for group in self.param_groups for p in group["params"][:1]]
        steep = [bool(p.grad.abs().max() > 0.15) for _, p in live]
        for group, p in () if any(steep) else live:
            p.sub_(p.grad, alpha=group["lr"])


class Centralized(optim.SGD):
    """A subclass that edits gradients, and whose first step differs from the rest."""

    def step(self):
        for p in (p for group in self.param_groups for p in group["params"]):
            if p.grad is not None and p.dim() > 1:
                p.grad.sub_(p.grad.mean(1, keepdim=True))
        super().step()


def transformers_adafactor(groups):
    return pytest.importorskip("transformers").Adafactor(groups, lr=0.01, relative_step=False)


def _with(kind, **options):
    return functools.partial(kind, **options)


_DECAY = {"weight_decay": 0.1, "maximize": True}
TRACED = {
    "adadelta": _with(optim.Adadelta, rho=0.8, eps=1e-4, **_DECAY),
    "adafactor": _with(optim.Adafactor, eps=(1e-3, 0.4), d=1.1, **_DECAY),
    "adagrad": _with(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.2, **_DECAY),
    "adamax": _with(optim.Adamax, foreach=True, **_DECAY),
    "asgd": _with(optim.ASGD, lambd=0.1, t0=20, **_DECAY),
    "nadam": _with(optim.NAdam, momentum_decay=0.1, **_DECAY),
    "radam": _with(optim.RAdam, betas=(0.9, 0.9), **_DECAY),
    "rmsprop": _with(optim.RMSprop, momentum=0.5, centered=True, eps=1e-3, **_DECAY),
    "rprop": _with(optim.Rprop, etas=(0.6, 1.1), step_sizes=(1e-3, 0.02), maximize=True),
    "plain adadelta": optim.Adadelta,
    "plain adafactor": optim.Adafactor,
    "plain adagrad": optim.Adagrad,
    "plain adamax": optim.Adamax,
    "plain asgd": optim.ASGD,
    "plain nadam": optim.NAdam,
    "plain radam": optim.RAdam,
    "plain rmsprop": optim.RMSprop,
    "plain rprop": optim.Rprop,
    "decoupled nadam": _with(optim.NAdam, weight_decay=0.1, decoupled_weight_decay=True),
    "decoupled radam": _with(optim.RAdam, weight_decay=0.1, decoupled_weight_decay=True),
    "fused adagrad": _with(optim.Adagrad, fused=True),
    "tensor rate": lambda groups: optim.NAdam(groups, lr=torch.tensor(0.01)),
    "lion": Lion,
    "legacy": Legacy,
    "normalized": Normalized,
    "cautious": Cautious,
    "centralized": _with(Centralized, lr=0.05, momentum=0.9, dampening=0.2),
    "subclass": type("Mine", (optim.AdamW,), {}),
    "transformers": transformers_adafactor,
}


def cases(*quick):
    """A test case for each optimizer. All but those in `quick` are marked slow."""
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in TRACED]


def grouped(name, net):
    head = {"params": net.head.parameters(), **({} if name == "transformers" else {"lr": 0.004})}
    return TRACED[name]([{"params": [*net.body.parameters(), net.unused]}, head])
