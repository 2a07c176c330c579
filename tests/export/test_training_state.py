"""What keeps a training file's state sound: precision, skipped batches, and exporting again."""

import copy

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch import nn

import ortgrad
from tests.eager_check import assert_same
from tests.export.hosts import OPTIMIZERS, Net, Training, batch, eager_step, grouped, host
from tests.training.folders import (
    CLASSIFIER,
    SHAPES,
    assert_identical,
    examples,
    export,
    parse,
    weights_of,
)

slow = pytest.mark.slow
TRACED = {"rmsprop": (torch.optim.RMSprop, {}), "nadam": (torch.optim.NAdam, {})}
EACH = ["adam", *(pytest.param(x, marks=slow) for x in {**OPTIMIZERS, **TRACED} if x != "adam")]


def format_of(folder):
    (number,) = {
        entry.value
        for name in ("train.onnx", "eval.onnx")
        for entry in onnx.load(folder / name).metadata_props
    }
    return number


@pytest.mark.parametrize("name", EACH)
def test_a_host_accumulates_and_skips_batches_that_are_not_finite(name, tmp_path):
    (kind, options), net = (OPTIMIZERS | TRACED)[name], Net()
    optimizer = grouped(kind, net, **options)
    ortgrad.export_training(
        net, batch(), tmp_path, optimizer=optimizer, accumulate=3, max_grad_norm=0.5
    )
    files = Training(tmp_path)
    for count in (3, 3, 1, 2):
        files.state["optimizer.accumulate"] = np.array(count)
        optimizer.zero_grad()
        for fault in [torch.nan, torch.inf, torch.nan][:count]:
            data, before = batch(), dict(files.state)
            assert not files.step(**data | {"x": data["x"] * fault}).isfinite()
            assert_identical(files.state, before)
            (loss := net(**data)).div(count).backward()
            assert_same(files.step(**data), loss.detach())
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
    files.assert_equals(net)
    assert (files.state["optimizer.step"], format_of(tmp_path)) == (4, "2")
    ortgrad.load_state(net, files.state, optimizer=grouped(kind, net, **options))


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "adamax"])
def test_a_finite_loss_with_an_infinite_gradient_is_skipped(optimizer, tmp_path):
    model = parse("(float[2] x) => (float[2] y) { h = Mul(x, w)  y = Sqrt(h) }", w=np.ones(2, "f"))
    ortgrad.export_training(model, None, tmp_path, optimizer=optimizer, loss="mse")
    files, ones = Training(tmp_path), np.ones(2, "f")
    before = dict(files.state)
    assert files.step(x=ones * 0, target=ones) == 1
    assert_identical(files.state, before)
    assert format_of(tmp_path) == "1"


@pytest.mark.parametrize("name", ["adamw", "rmsprop"])
def test_float16_follows_float32_where_its_gradients_would_underflow(name, tmp_path):
    text = "(float16[64, 8] x) => (float16[64, 256] y) { y = MatMul(x, w) }"
    w = (torch.randn(8, 256) / 10).half()
    model, optimizer = parse(text, w=w.numpy()), {"name": name, "lr": 1e-5, "eps": 1e-12}
    ortgrad.export_training(model, None, tmp_path, optimizer=optimizer, loss="mse")
    files, master = Training(tmp_path), w.float().requires_grad_()
    kind = {"adamw": torch.optim.AdamW, "rmsprop": torch.optim.RMSprop}[name]
    reference = kind([master], lr=1e-5, eps=1e-12)
    for _ in range(10):
        x, target = (torch.randn(64, 8) / 100).half(), (torch.randn(64, 256) / 1000).half()
        files.step(x=x, target=target)
        eager_step(lambda x, t: (x @ master - t).square().mean(), reference, x.float(), target)
    moved, expected = torch.from_numpy(files.state["w"]) - w, master.detach() - w
    assert (moved - expected).norm() < 0.05 * expected.norm()
    assert format_of(tmp_path) == "2"
    for source in (model, onnx.load(tmp_path / "eval.onnx")):
        trained = weights_of(ortgrad.load_state(source, files.state))["w"]
        np.testing.assert_array_equal(trained, files.state["w"].astype(np.float16), strict=True)


def test_a_bfloat16_model_takes_and_gives_float32(tmp_path):
    text = """(bfloat16[3] x) => (bfloat16[3] y) {
        a = Cast<to=1>(x)  b = Cast<to=1>(w)  c = Mul(a, b)  y = Cast<to=16>(c)
    }"""
    model, x = parse(text, w=np.ones(3, ml_dtypes.bfloat16)), np.float32([1, 2, 3])
    ortgrad.export_training(model, None, tmp_path, optimizer={"name": "sgd", "lr": 1e-4}, loss="l1")
    files = Training(tmp_path)
    np.testing.assert_array_equal(files.evaluate({"x": x, "target": x} | files.state)["y"], x)
    assert files.step(x=x, target=x * 0) == 2
    np.testing.assert_allclose(1 - files.state["w"], x / 3e4, rtol=0.01)  # Too small for bfloat16.


def test_the_loss_scale_falls_until_the_gradients_fit_and_rises_again(tmp_path):
    # Between arithmetic nodes, ONNX Runtime's CPU provider would never round to float16.
    text = "(float16[1, 2] x) => (float16[1] y) { v = Concat<axis=0>(u, w)  y = MatMul(x, v) }"
    model = parse(text, u=np.ones(1, "f2"), w=np.ones(1, "f2"))
    ortgrad.export_training(model, None, tmp_path, optimizer={"name": "sgd", "lr": 0}, loss="l1")
    files, zero, ones = Training(tmp_path), np.zeros(1, "f2"), np.ones((1, 2), "f2")
    files.step(x=ones * np.nan, target=zero)
    assert files.state["optimizer.loss_scale"] == 1024
    for _ in range(5):
        files.step(x=ones * 500, target=zero)  # 500 * 128 is the most that float16 holds.
    assert (files.state["optimizer.loss_scale"], files.state["optimizer.step"]) == (128, 2)
    for _ in range(198):
        files.step(x=ones, target=zero)
    assert files.state["optimizer.loss_scale"] == 256


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [
        (torch.bfloat16, torch.optim.AdamW),
        pytest.param(torch.float16, torch.optim.AdamW, marks=slow),
        pytest.param(torch.bfloat16, torch.optim.RMSprop, marks=slow),
        pytest.param(torch.float16, torch.optim.RMSprop, marks=slow),
    ],
)
def test_a_half_precision_module_trains_as_with_master_weights(dtype, kind, tmp_path):
    net, data = Net().to(dtype), batch(64)
    net.body[0].requires_grad_(False)
    data["x"] = data["x"].to(dtype)
    ortgrad.export_training(net, data, tmp_path, optimizer=kind(net.parameters(), lr=1e-4))
    files, master = Training(tmp_path), copy.deepcopy(net).float()
    assert "bfloat16" not in {array.dtype.name for array in files.state.values()}
    start, optimizer = master.head.weight.detach().clone(), kind(master.parameters(), lr=1e-4)
    fed = data | {"x": data["x"].float()} if dtype == torch.bfloat16 else data
    for _ in range(5):
        expected = eager_step(master, optimizer, data["x"].float(), data["labels"])
        assert abs(files.step(**fed) - expected) < 0.02
    moved = torch.from_numpy(files.state["head.weight"]) - start
    assert (moved - (master.head.weight - start)).norm() < 0.05 * moved.norm()
    assert np.isfinite(files.evaluate(fed | files.state)["loss"])
    ortgrad.load_state(net, files.state, optimizer=kind(net.parameters()))
    assert torch.equal(net.head.weight, (start + moved).to(dtype))


@pytest.mark.filterwarnings("error")
def test_exporting_again_keeps_a_state_only_if_it_was_trained(tmp_path):
    export(export(tmp_path), optimizer="sgd")
    assert len(list(tmp_path.iterdir())) == 3
    for name in ("state.step-1.safetensors", "state.step-1.2.safetensors"):
        files = Training(tmp_path)
        files.step(**examples())
        save_file(files.state, tmp_path / "state.safetensors")
        with pytest.warns(UserWarning, match=f"kept as .*{name}"):
            export(tmp_path)
        assert_identical(load_file(tmp_path / name), files.state)
        assert Training(tmp_path).state["optimizer.step"] == 0


def test_an_onnx_model_s_frozen_weights_are_stored_once(tmp_path):
    plain = Training(export(tmp_path / "plain", wrt="?2"))
    shared = Training(export(tmp_path / "shared", wrt="?2", share_frozen=True))
    frozen = weights_of(parse(CLASSIFIER, **SHAPES))["w1"].tobytes()
    assert sum(x.read_bytes().count(frozen) for x in (tmp_path / "shared").iterdir()) == 1
    folder = (tmp_path / "shared").rename(tmp_path / "moved")
    trainer = ortgrad.Trainer(folder, kernels="standard")
    for data in (examples(seed=seed) for seed in range(3)):
        assert (loss := plain.step(**data)) == shared.step(**data)
        assert trainer.step(data) == pytest.approx(loss)
    trainer.export(tmp_path / "model.onnx")
    assert format_of(folder) == "2"
    (folder / "frozen.data").unlink()
    found, expected = (
        host(tmp_path / "model.onnx")({"x": data["x"]}),
        plain.evaluate(data | plain.state),
    )
    np.testing.assert_allclose(found["y"], expected["y"], atol=1e-5)
    with pytest.raises(ortgrad.OrtgradError, match=r"'frozen\.data', is missing"):
        ortgrad.Trainer(folder)


def test_a_module_s_frozen_weights_leave_the_state(tmp_path):
    net = Net()
    net.body[0] = nn.Sequential(nn.Linear(5, 99), nn.Linear(99, 6)).requires_grad_(False)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    ortgrad.export_training(net, batch(), tmp_path, optimizer=optimizer, share_frozen=True)
    files = Training(tmp_path)
    assert not any(name.startswith("body.0") for name in files.state)
    for data in (batch(), batch(3)):
        assert_same(files.step(**data), eager_step(net, optimizer, *data.values()))
    assert_same(torch.from_numpy(files.evaluate(data | files.state)["loss"]), net.eval()(**data))


def test_weights_that_share_a_gradient_accumulate_separately(tmp_path):
    model = parse("(float[3] x) => (float[3] y) { w = Add(a, b)  y = Mul(x, w) }", a=(3,), b=(3,))
    optimizer, (a, b) = {"name": "sgd", "lr": 1}, weights_of(model).values()
    ortgrad.export_training(model, None, tmp_path, optimizer=optimizer, loss="mse", accumulate=2)
    files, batches = Training(tmp_path), torch.randn(2, 3).numpy()
    for x in batches:
        files.step(x=x, target=x * 0)
    gradient = (2 / 3 * batches**2 * (a + b)).mean(0)
    np.testing.assert_allclose([files.state[x] for x in "ab"], [a - gradient, b - gradient], 1e-5)
