"""An edit that eager allows between forward and backward, by any route, changes nothing."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ortgrad
from tests.eager_check import Lambda, assert_same, pair, rand

ROUTES = {
    "in place": lambda x: x.detach().mul_(-3),
    "data": lambda x: x.data.mul_(-3),
    "numpy": lambda x: np.multiply(x.detach().numpy(), -3, out=x.detach().numpy()),
}
# Eager saves neither the first argument nor the result of any of these.
FUNCTIONS = {
    "clone": lambda x, w: x.clone() @ w,
    "detached clone": lambda x, w: (w @ x.detach().clone()).logsumexp(1) + 1,
    "contiguous": lambda x, w: x.T.contiguous() * w,
    "reshape that copies": lambda x, w: x.T.reshape(-1).sin() * w.reshape(-1),
    "by one": lambda x, w: (x * 1).sin() + w,
    "cast and back": lambda x, w: x.double().float().cos() + w,
    "comparison": lambda x, w: torch.where(x > 0, w, w * w),
    "quotient": lambda x, w: (x + 1) / w,
    "cloned result": lambda x, w: (x + w).tanh().clone(),
    "flipped twice": lambda x, w: x.flip(0).flip(0).square() + w,
    "one part": lambda x, w: torch.cat([x]).square() + w,
}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled(10)
def test_an_input_and_the_result_are_edited(name, recompute):
    model = Lambda(FUNCTIONS[name])
    wrapped = ortgrad.ORTModule(model, fallback="never", recompute=recompute)

    def gradients(model, edit, order):
        torch.manual_seed(0)
        leaf, w = rand(40, 40), (torch.rand(40, 40) + 1).requires_grad_()
        y = model(x := leaf + 0, w)
        dy = torch.randn_like(y)
        edit(x), edit(y)
        found = torch.autograd.grad(y, (leaf, w), dy, allow_unused=True, create_graph=order == 2)
        live = [d.square().sum() for d in found if d is not None and d.requires_grad]
        return torch.autograd.grad(live, w, materialize_grads=True) if live else found

    for edit in ROUTES.values():
        for order in (1, 2):
            assert_same(gradients(wrapped, edit, order), gradients(model, edit, order))


@pytest.mark.parametrize("function", [torch.mul, lambda x, w: (x + w).exp()])
def test_an_edit_that_eager_refuses_is_refused(function):
    for model in pair(function):
        y = model(x := rand(3) + 0, rand(3))
        x.detach().add_(1), y.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


class Queue(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("queue", torch.randn(4, 6))

    def forward(self, x):
        loss = (super().forward(x) @ self.queue.clone()).logsumexp(1).mean()
        self.queue[:, :3] = x.T
        return loss


class Clipped(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.1, 0.1)
        self.bias.data.clamp_(-0.2, 0.2)
        return super().forward(x) * self.bias


def spectral():
    layers = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 8)), nn.BatchNorm1d(8), nn.Tanh()
    return nn.Sequential(*layers)


@pytest.mark.parametrize("build", [Queue, lambda: Clipped(4, 4), spectral])
def test_a_module_edits_its_state_between_forward_passes_that_share_a_backward_pass(build):
    def scenario(model):
        torch.manual_seed(1)
        x = rand(3, 4)
        y = model(x)
        (slope,) = torch.autograd.grad(y, x, torch.randn_like(y), create_graph=True)
        later = model(torch.randn(3, 4))
        (slope.square().sum() + (later * torch.randn_like(later)).sum()).backward()
        return [p.grad for p in model.parameters() if p.dim() == 2], list(model.buffers())

    torch.manual_seed(0)
    eager = build()
    wrapped = ortgrad.ORTModule(copy.deepcopy(eager), fallback="never")
    assert_same(scenario(wrapped), scenario(eager))


def test_labels_and_masks_that_are_refilled():
    def loss(x, labels, mask):
        return F.cross_entropy(x.masked_fill(~mask, -2), labels + 0)

    results = []
    for model in pair(loss):
        torch.manual_seed(0)
        x, labels, mask = rand(5, 7), torch.randint(7, (5,)), torch.rand(5, 7) > 0.5
        y = model(x, labels, mask)
        labels.zero_(), mask.fill_(False)
        results.append(torch.autograd.grad(y, x))
    assert_same(*results)
