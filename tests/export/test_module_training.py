"""`export_training` of a module, against `torch.optim`."""

import copy
import types

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import save_file
from torch import nn

import ortgrad
from tests.eager_check import assert_same
from tests.export.hosts import OPTIMIZERS, Net, Training, batch, eager_step, grouped, host


def exported(net, optimizer, folder, args=None, **options):
    ortgrad.export_training(net, args or batch(), folder, optimizer=optimizer, **options)
    return Training(folder)


@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sampled(4)
def test_fifty_steps_equal_torch_optim(name, max_grad_norm, tmp_path):
    (kind, options), net = OPTIMIZERS[name], Net()
    net.body[1].bias.requires_grad_(False)
    optimizer = grouped(kind, net, **options)
    files = exported(net, optimizer, tmp_path, max_grad_norm=max_grad_norm)
    assert not optimizer.state
    for step in range(50):
        data = batch(5 + step % 4)
        expected = eager_step(net, optimizer, *data.values(), max_grad_norm=max_grad_norm)
        assert_same(files.step(**data), expected)
        optimizer.param_groups[0]["lr"] *= 0.95
        files.state["optimizer.lr.0"] *= 0.95
    files.assert_equals(net)
    assert files.state["optimizer.step"] == 50
    data = batch(1)
    assert_same(torch.from_numpy(files.evaluate(data | files.state)["loss"]), net.eval()(**data))


@pytest.mark.parametrize("name", ["momentum", "adamw"])
def test_an_optimizer_continues_from_its_state(name, tmp_path):
    (kind, options), net = OPTIMIZERS[name], Net()
    optimizer = kind(net.parameters(), **options)
    net.head.requires_grad_(False)
    for _ in range(3):
        eager_step(net, optimizer, *batch().values())
    net.head.requires_grad_(True)  # Its count of steps is now behind the others'.
    files = exported(net, optimizer, tmp_path)
    for data in [batch() for _ in range(4)]:
        assert_same(files.step(**data), eager_step(net, optimizer, *data.values()))
    files.assert_equals(net)
    with pytest.raises(ortgrad.OrtgradError, match="no place for"):
        ortgrad.load_state(net, files.state, optimizer=torch.optim.SGD(net.parameters()))
    fresh = kind(net.parameters(), **options | {"lr": 1.0})
    ortgrad.load_state(net, files.state, optimizer=fresh)
    assert_same(*([x.state.get(p, {}) for p in net.parameters()] for x in (fresh, optimizer)))
    assert_same(fresh.param_groups[0]["lr"], options["lr"])


class Predicts(Net):
    def forward(self, x, labels):
        logits = self.head(nn.functional.dropout(self.body(x), 0.5, self.training))
        return {"logits": logits, "loss": nn.functional.cross_entropy(logits, labels)}


def test_the_files_interface_and_loading_their_state_back(tmp_path):
    net, data = Predicts(), batch()
    files = exported(net, torch.optim.AdamW(net.parameters(), lr=0.1), tmp_path)
    assert all(layer.training for layer in net.modules())
    assert {"optimizer.lr", "optimizer.step", "optimizer.head.bias.exp_avg"} < set(files.state)
    train, evaluation = (onnx.load(tmp_path / name) for name in ("train.onnx", "eval.onnx"))
    for model in (train, evaluation):
        assert {x.name for x in model.graph.input} == {*data, *files.state}
        assert [(entry.key, entry.value) for entry in model.metadata_props] == [
            ("ortgrad.format", "1")
        ]
    assert [y.name for y in evaluation.graph.output] == ["loss", "logits"]
    assert len({float(files.train(data | files.state)["loss"]) for _ in range(5)}) > 1  # Dropout.
    for _ in range(3):
        files.step(**data)
    save_file(files.state, tmp_path / "trained.safetensors")

    assert ortgrad.load_state(net, tmp_path / "trained.safetensors") is net
    files.assert_equals(net)
    inference = ortgrad.load_state(evaluation, files.state, outputs="logits")
    onnx.save(inference, tmp_path / "inference.onnx")
    assert [x.name for x in inference.graph.input] == ["x"]
    logits = host(tmp_path / "inference.onnx")({"x": data["x"]})["logits"]
    assert_same(torch.from_numpy(logits), net.eval()(**data)["logits"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head.bais": np.zeros(3, "f")}, r"no place for 'head\.bais'.*nearest are 'head\.bias'"),
        ({"head.bias": np.zeros(4, "f")}, r"shape \[4\] in the state, but \[3\]"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    net = Net()
    before = copy.deepcopy(dict(net.state_dict()))
    with pytest.raises(ortgrad.OrtgradError, match=message):
        ortgrad.load_state(net, {"unused": np.zeros(2, "f"), **change})
    assert_same(dict(net.state_dict()), before)


class Stateful(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.kept, self.plain = function, 0, None, torch.zeros(5)
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))
        self.register_buffer("average", torch.zeros(5))
        self.register_buffer("table", torch.arange(5.0), persistent=False)

    def forward(self, x, labels):
        return self.function(self, self.layer(x) * self.table).square().mean()


def _replaces_a_buffer(self, y):
    self.average = 0.9 * self.average + 0.1 * y.detach().mean(0)
    return y - self.average


def _clamps_a_weight(self, y):
    with torch.no_grad():
        self.layer.bias.clamp_(-0.1, 0.1)
    return y


def _keeps_a_result(self, y):
    self.kept = y
    return y


def _fills_a_cache(self, y):
    if self.kept is None:
        self.kept = torch.arange(5.0).cos()
    return y * self.kept


@pytest.mark.parametrize(
    "function",
    [
        _replaces_a_buffer,
        _clamps_a_weight,
        _keeps_a_result,
        _fills_a_cache,
        lambda _, y: y.view(40),
    ],
)
def test_what_forward_changes_is_carried_along(function, tmp_path):
    net = Stateful(function)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    files = exported(net, optimizer, tmp_path)
    assert net.kept is None
    assert "table" not in files.state
    for data in [batch() for _ in range(4)]:
        assert_same(files.step(**data), eager_step(net, optimizer, *data.values()))
    files.assert_equals(net)


def _counts(self, y):
    self.calls += 1
    return y * min(self.calls, 5)


def _counts_in_an_object(self, y):
    self.schedule.calls += 1
    return y * min(self.schedule.calls, 5)


def _carries(self, y):
    y = y if self.kept is None else y + self.kept
    self.kept = y.detach()
    return y


def _replaces_a_tensor(self, y):
    self.plain = self.plain + 1
    return y * self.plain


def _grows(self, y):
    self.average = torch.cat([self.average, y[0].detach()])
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (_counts, "'calls': forward carries it"),
        (_counts_in_an_object, "'schedule.calls': forward carries it"),
        (_carries, "'kept': forward carries it"),
        (_replaces_a_tensor, "'plain': forward carries it"),
        (lambda self, y: y * self.plain.add_(1), "plain: forward edits it"),
        (_grows, "'average': forward changes its shape"),
    ],
)
def test_state_outside_buffers_is_refused(function, message, tmp_path):
    net = Stateful(function)
    net.schedule = types.SimpleNamespace(calls=0)
    with pytest.raises(ortgrad.UnsupportedError, match=message):
        exported(net, torch.optim.SGD(net.parameters()), tmp_path / "out")
    assert (net.calls, net.kept, net.plain.tolist()) == (0, None, [0] * 5)
    assert net.schedule.calls == 0
    assert not list(tmp_path.iterdir())


def test_batch_arguments_of_different_lengths_fail_the_run(tmp_path):
    net = Net()
    files = exported(net, torch.optim.SGD(net.parameters()), tmp_path)
    with pytest.raises(Exception, match=r"needs labels\.shape\[0\] == batch"):
        files.evaluate(files.state | batch(4) | {"labels": batch(1)["labels"]})


def test_float64_stays_float64(tmp_path):
    net, data = Net().double(), batch()
    data["x"] = data["x"].double()
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.013)
    files = exported(net, optimizer, tmp_path, data)
    for _ in range(3):
        assert_same(files.step(**data), eager_step(net, optimizer, *data.values()))
    files.assert_equals(net)


def _hooked(parameters):
    optimizer = torch.optim.SGD(parameters)
    optimizer.register_step_pre_hook(print)
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (torch.optim.LBFGS, "LBFGS: .*closure"),
        (torch.optim.SparseAdam, "SparseAdam: .*sparse"),
        (lambda p: torch.optim.Adam(p, differentiable=True), "`differentiable`"),
        (_hooked, "step hook"),
        (lambda p: torch.optim.SGD([nn.Parameter(torch.ones(7))]), r"shape \[7\] that is not one"),
    ],
)
def test_an_optimizer_without_a_graph_is_refused_by_name(make, message, tmp_path):
    net = Net()
    with pytest.raises(ortgrad.OrtgradError, match=message):
        exported(net, make(net.parameters()), tmp_path)


def test_a_module_must_return_its_loss(tmp_path):
    net = nn.Linear(5, 2)
    with pytest.raises(ortgrad.OrtgradError, match=r"must return its loss.*shape \[8, 2\]"):
        exported(net, torch.optim.SGD(net.parameters()), tmp_path, (torch.ones(8, 5),))
