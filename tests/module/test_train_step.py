"""`TrainStep`, against the same loop in eager PyTorch."""

import copy
import gc
import io
import warnings
import weakref

import pytest
import torch
from torch import nn

import ortgrad
from ortgrad.graph import notes, walk
from ortgrad.optim import step_state
from ortgrad.targets.devices import DeviceTarget
from tests.eager_check import assert_same
from tests.export.hosts import OPTIMIZERS, Net, batch, eager_step, grouped

ADAMW = torch.optim.AdamW
EITHER_KERNELS = pytest.mark.parametrize("kernels", ["generated", "standard"])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Pair:
    """A module and its optimizer under TrainStep, and copies of both in eager."""

    def __init__(
        self,
        net,
        make=lambda net: ADAMW(net.parameters(), lr=0.01),
        max_grad_norm=None,
        kernels="generated",
    ):
        self.nets = net, copy.deepcopy(net)
        self.optimizers = tuple(map(make, self.nets))
        self.max_grad_norm = max_grad_norm
        self.train = ortgrad.TrainStep(
            net, self.optimizers[0], max_grad_norm=max_grad_norm, kernels=kernels
        )

    def step(self, *data):
        data = data or batch().values()
        expected = eager_step(
            self.nets[1], self.optimizers[1], *data, max_grad_norm=self.max_grad_norm
        )
        assert_same(self.train(*data), expected)

    def both(self, change):
        for net, optimizer in zip(self.nets, self.optimizers, strict=True):
            change(net, optimizer)

    def check(self):
        assert_same(*(dict(net.state_dict()) for net in self.nets))
        states = (optimizer.state_dict()["state"] for optimizer in self.optimizers)
        assert_same(*({i: dict(sorted(s.items())) for i, s in sorted(x.items())} for x in states))


@EITHER_KERNELS
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sampled(5)
def test_fifty_steps_equal_torch_optim(name, kernels):
    kind, options = OPTIMIZERS[name]
    clips = 0.5 if name in ("nesterov", "adamw") else None
    pair = Pair(Net(), lambda net: grouped(kind, net, **options), clips, kernels)
    # This scheduler changes the momentum or the first beta too.
    schedule = torch.optim.lr_scheduler.OneCycleLR
    cycles = name != "sgd"
    schedules = [schedule(x, 0.02, total_steps=51, cycle_momentum=cycles) for x in pair.optimizers]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Detected call of `lr_scheduler")
        for step in range(50):
            pair.step(*batch(5 + step % 3).values())
            for scheduler in schedules:
                scheduler.step()
    pair.check()
    assert all(p.grad is None for p in pair.nets[0].parameters())


def _reload(net, optimizer):
    buffer = io.BytesIO()
    torch.save([net.state_dict(), optimizer.state_dict()], buffer)
    weights, state = torch.load(io.BytesIO(buffer.getvalue()))
    for entry in state["state"].values():
        entry["exp_avg"] *= 0.5
        entry["step"] += 3
    net.load_state_dict(weights)
    optimizer.load_state_dict(state)


def _eager_step_of_the_head(net, optimizer):
    optimizer.zero_grad()
    net.head(torch.ones(6)).sum().backward()
    optimizer.step()


def _replace_the_head(net, optimizer):
    torch.manual_seed(1)
    net.head = nn.Linear(6, 3)
    optimizer.add_param_group({"params": net.head.parameters(), "lr": 0.1})


CHANGES = {
    "checkpoint": _reload,
    "eager step": _eager_step_of_the_head,
    "new head": _replace_the_head,
    "freeze": lambda net, _: net.body[0].requires_grad_(False),
    "eval": lambda net, _: net.eval(),
    "new memory": lambda net, _: setattr(net.head.bias, "data", torch.ones(3)),
    "strides": lambda net, _: setattr(
        net.head.weight, "data", net.head.weight.data.T.contiguous().T
    ),
    "edit": lambda net, _: net.head.bias.data.fill_(1),
    "reset": lambda _, optimizer: optimizer.state.clear(),
    "new slot": lambda net, x: x.state[net.head.bias].update(exp_avg=torch.ones(3)),
    "moved slot": lambda net, x: setattr(x.state[net.head.bias]["exp_avg"], "data", torch.ones(3)),
    "edited count": lambda net, x: x.state[net.head.bias]["step"].fill_(9),
    "option": lambda _, x: x.param_groups[0].update(weight_decay=0, lr=torch.tensor(0.05)),
    "dropped": lambda _, optimizer: optimizer.param_groups[0]["params"].pop(),
}


@EITHER_KERNELS
@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.sampled(12)
def test_a_change_between_steps_takes_effect(name, kernels):
    pair = Pair(Net(), kernels=kernels)
    pair.step()
    pair.both(CHANGES[name])
    pair.step()
    pair.step()
    pair.both(lambda net, x: x.state.pop(net.head.bias) if name == "dropped" else None)
    pair.check()


class Function(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function, self.scale = function, 1.0
        self.w = nn.ParameterList(torch.randn(shape) for shape in shapes or [5])

    def forward(self, x, labels):
        return self.function(self, x)


def _edits_a_weight(self, x):
    with torch.no_grad():
        self.w[0].copy_(self.w[1])
    return (x * self.w[0] * self.w[1]).sin().sum()


def _keeps_a_result(self, x):
    self.kept = x * self.w[0]
    self.scale *= 0.9
    return self.kept.sin().sum(0)[1:2] * self.scale


FUNCTIONS = {
    "each is the other's gradient": lambda self, x: (self.w[0] * self.w[1]).sum(),
    "edits a weight": _edits_a_weight,
    "keeps a result": _keeps_a_result,
    "zero gradient": lambda self, x: (self.w[0].round() + self.w[1] * x).sum(),
}


@EITHER_KERNELS
@pytest.mark.parametrize("joined", [2**14, 1])
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled(8)
def test_weights_are_overwritten_only_after_their_last_use(name, joined, kernels, monkeypatch):
    monkeypatch.setattr(step_state, "_MAX_JOINED", joined)
    monkeypatch.setattr(step_state, "_PART_LENGTH", 2**14 if joined > 1 else 3)
    net = Function(FUNCTIONS[name], 5, 5)
    pair = Pair(net, lambda net: torch.optim.SGD(net.parameters(), 0.1, 0.9), kernels=kernels)
    for _ in range(3):
        data = batch()
        eager = eager_step(pair.nets[1], pair.optimizers[1], *data.values())
        assert_same(pair.train(**data), eager.sum())
    pair.check()
    assert_same(*(getattr(net, "kept", None) for net in pair.nets))


@EITHER_KERNELS
def test_every_write_waits_for_the_whole_backward_pass(kernels, monkeypatch):
    """The runtime may order nodes as it likes, so only the graph's edges can promise this."""
    graphs, compile = [], DeviceTarget.compile

    def recording(target, graph, *rest):
        graphs.append(graph)
        return compile(target, graph, *rest)

    def took(node):
        generated = notes.GENERATED.of(node)
        return {kind for kind, _ in generated.nodes} if generated else {node.op_type}

    monkeypatch.setattr(DeviceTarget, "compile", recording)
    Pair(Net(), kernels=kernels).step()
    (graph,) = graphs
    products = {n for n in graph if took(n) & {"Gemm", "MatMul", "FusedMatMul"}}
    writes = [y for y in graph.outputs if took(y.producer()) & {"Split", "Update"}]
    assert len(products) >= 5
    assert len(writes) in (5, 7)  # The parameters, and the two moments if one kernel writes all.
    assert all(products < walk.ancestors([y]) for y in writes)


@EITHER_KERNELS
def test_a_step_that_fails_changes_nothing(kernels):
    pair = Pair(
        Net(), lambda net: torch.optim.SGD(net.parameters(), 0.1, 0.9, 0.5), kernels=kernels
    )
    for _ in range(2):
        with pytest.raises(IndexError, match="out of bounds"):
            pair.train(torch.randn(8, 5), torch.full([8], 3))
        pair.check()
        pair.step()


def test_a_copy_trains_its_own_module_and_a_deleted_step_is_freed():
    pair = Pair(Net())
    pair.step()
    copy.deepcopy(pair.train)(**batch())
    pair.check()
    held = [weakref.ref(x) for x in (pair.optimizers[0], pair.nets[0].head.weight)]
    del pair
    gc.collect()
    gc.collect()  # The first collection only runs the finalizers.
    assert [x() for x in held] == [None, None]


def test_autograd_sees_that_the_weights_changed():
    pair = Pair(Net())
    loss = pair.nets[0](**batch())
    pair.train(**batch())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@EITHER_KERNELS
def test_convolutions_dropout_and_mixed_types(kernels):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last)
            self.head = nn.Linear(12, 1).double()

        def forward(self, x):
            y = self.head(self.conv(x).flatten(1).double())
            return {"noise": nn.functional.dropout(y), "loss": y.square().mean().float()}

    net, x = Mixed(), torch.randn(4, 2, 4, 4)
    eager = copy.deepcopy(net)
    step = ortgrad.TrainStep(net, ADAMW(net.parameters()), kernels=kernels)
    optimizer = ADAMW(eager.parameters())
    for _ in range(3):
        assert_same(step(x), eager_step(lambda x: eager(x)["loss"], optimizer, x))
    torch.testing.assert_close(net.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-6)


@EITHER_KERNELS
def test_dropout_follows_the_seed(kernels):
    net = Function(lambda self, x: nn.functional.dropout(x * self.w[0]).sum())
    step = ortgrad.TrainStep(net, torch.optim.SGD(net.parameters(), lr=0), kernels=kernels)
    data, losses = batch(), []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        losses.append(step(**data))
    assert losses[0] == losses[2] != losses[1]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return -dy


def _hooks(self, x):
    y = x * self.w[0]
    y.register_hook(torch.neg)
    return y.sum()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: Reverse.apply(x * self.w[0]).sum(), "autograd.Function.*one graph"),
        (_hooks, "one graph"),
        (lambda self, x: self.w[0].sum() if x.sum() > 0 else x.sum(), "breaks the captured graph"),
        (lambda self, x: torch.linalg.svdvals(x * self.w[0]).sum(), "svd.*one graph"),
        (lambda self, x: x * self.w[0], r"must return its loss.*\[8, 5\]"),
        (lambda self, x: x.sum(), "none of the optimizer's parameters"),
    ],
)
def test_what_is_not_one_graph_is_refused(function, message):
    pair = Pair(Function(function))
    for _ in range(2):
        with pytest.raises(ortgrad.OrtgradError, match=message):
            pair.train(**batch())
    pair.check()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net, _: net.head.bias.register_hook(torch.neg), "has a hook"),
        (lambda net, _: net.head.register_full_backward_hook(print), "one graph"),
        (lambda _, optimizer: optimizer.register_step_post_hook(print), "step hook"),
        (lambda _, x: x.param_groups[0].update(differentiable=True), "`differentiable`"),
    ],
)
def test_what_is_added_later_is_refused_too(change, message):
    pair = Pair(Net())
    pair.step()
    change(pair.nets[0], pair.optimizers[0])
    with pytest.raises(ortgrad.UnsupportedError, match=message):
        pair.train(**batch())
    pair.check()


def test_a_gradient_that_would_be_lost_is_refused():
    pair, data = Pair(Net()), batch()
    with pytest.raises(ortgrad.UnsupportedError, match="requires a gradient"):
        pair.train(data["x"].requires_grad_() * 2, data["labels"])
    with torch.no_grad(), pytest.raises(ortgrad.OrtgradError, match="gradients are off"):
        pair.train(**batch())
    with pytest.raises(ortgrad.UnsupportedError, match="LBFGS"):
        ortgrad.TrainStep(pair.nets[0], torch.optim.LBFGS(pair.nets[0].parameters()))
