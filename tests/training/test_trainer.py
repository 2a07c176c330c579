"""`Trainer`, against eager PyTorch."""

import copy
import warnings

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch import nn

import ortgrad
from ortgrad.targets.cpu.exported import ExportedCpu
from tests.eager_check import assert_same
from tests.export.hosts import Net, batch, eager_step, grouped, host
from tests.training.folders import (
    CLASSIFIER,
    KERNELS,
    SHAPES,
    WITH_DROPOUT,
    assert_identical,
    examples,
    export,
    parse,
)


class Predicts(Net):
    def forward(self, x, labels):
        logits = self.head(self.body(x))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    net, folder = Predicts(), tmp_path_factory.mktemp("module")
    net.body[0].requires_grad_(False)
    optimizer = grouped(torch.optim.AdamW, net, lr=0.02)
    ortgrad.export_training(net, batch(), folder, optimizer=optimizer, max_grad_norm=0.5)
    return folder, net, optimizer


@pytest.fixture
def eager(exported):
    return copy.deepcopy(exported[1:])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export(tmp_path_factory.mktemp("classifier"), WITH_DROPOUT)


def standard(folder, **options):
    return ortgrad.Trainer(folder, kernels="standard", **options)


def state_of(trainer, tmp_path):
    trainer.save(tmp_path / "whole.safetensors", frozen=True)
    return load_file(tmp_path / "whole.safetensors")


def assert_equals(trainer, net, tmp_path):
    state, expected = state_of(trainer, tmp_path), dict(net.state_dict())
    assert_same({name: torch.from_numpy(state[name]) for name in expected}, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kernels", ["standard", "generated"])
def test_it_trains_evaluates_and_exports_as_eager(kernels, exported, eager, tmp_path):
    (net, optimizer), trainer = eager, ortgrad.Trainer(exported[0], kernels=kernels)
    for size in (8, 3, 2000, 5):
        data = batch(size)
        loss = eager_step(lambda *x: net(*x)["loss"], optimizer, *data.values(), max_grad_norm=0.5)
        assert_same(torch.tensor(trainer.step(data)), loss)
        trainer.lr *= 0.9
        for group in optimizer.param_groups:
            group["lr"] *= 0.9
    assert trainer.steps == 4
    assert_equals(trainer, net, tmp_path)
    data = batch(1)
    expected = net.eval()(**data)
    assert_same({name: torch.from_numpy(y) for name, y in trainer.evaluate(data).items()}, expected)
    trainer.export(tmp_path / "model.onnx")
    found = host(tmp_path / "model.onnx")({"x": data["x"]})
    assert_same(torch.from_numpy(found.pop("logits")), expected["logits"])
    assert not found


@pytest.mark.parametrize("kernels", KERNELS)
def test_any_folder_accumulates_even_across_a_checkpoint(kernels, exported, eager, tmp_path):
    (net, optimizer), trainer = eager, ortgrad.Trainer(exported[0], kernels=kernels)
    for count in (1, 3, 2):
        optimizer.zero_grad()
        for number in range(count):
            data = batch()
            (loss := net(**data)["loss"]).div(count).backward()
            call = trainer.step if number == count - 1 else trainer.accumulate
            assert_same(torch.tensor(call(data)), loss.detach())
            if (count, number) == (3, 1):
                trainer.save(tmp_path / "midway.safetensors")
                trainer = ortgrad.Trainer(exported[0], kernels=kernels)
                trainer.load(tmp_path / "midway.safetensors")
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
    assert trainer.steps == 3
    assert_equals(trainer, net, tmp_path)


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_resumed_run_draws_the_same_masks(kernels, folder, tmp_path):
    first, second = (ortgrad.Trainer(folder, kernels=kernels, seed=seed) for seed in (1, 2))
    first.lr = second.lr = 0
    losses = [trainer.step(examples()) for trainer in (first, first, second)]
    assert len(set(losses)) == 3
    first.lr = 0.01
    first.save(tmp_path / "checkpoint.safetensors")
    second.accumulate(examples())  # The checkpoint has no such batch, so it must be forgotten.
    second.load(tmp_path / "checkpoint.safetensors")
    for seed in range(3):
        assert first.step(examples(seed=seed)) == pytest.approx(second.step(examples(seed=seed)))
    for name, data in state_of(first, tmp_path).items():
        np.testing.assert_allclose(state_of(second, tmp_path)[name], data, rtol=1e-4)


@pytest.mark.parametrize("kernels", KERNELS)
def test_draws_have_their_distributions(kernels, tmp_path):
    text = """(float[N] x) => (float[N] y, float[N] u, float[N] v, float[40000] n) {
        y = Mul(x, w)  u = RandomUniformLike<low=-1.0, high=3.0>(x)  v = RandomUniformLike(x)
        n = RandomNormal<shape=[40000], mean=2.0, scale=0.5>()
    }"""
    model, zeros = parse(text, w=(1,)), np.zeros(40000)
    ortgrad.export_training(model, None, tmp_path, optimizer="sgd", loss="mse", of="y")
    found = ortgrad.Trainer(tmp_path, kernels=kernels).evaluate({"x": zeros, "target": zeros})
    u, v, n = (found[name] for name in "uvn")
    moments = [u.min(), u.max(), u.mean(), u.std(), n.mean(), n.std(), np.corrcoef(u, v)[0, 1]]
    np.testing.assert_allclose(moments, [-1, 3, 1, 4 / 12**0.5, 2, 0.5, 0], atol=0.02)


def test_a_checkpoint_holds_what_changes(exported, eager, tmp_path):
    folder, path = exported[0], tmp_path / "checkpoint.safetensors"
    trainer, start = standard(folder), load_file(folder / "state.safetensors")
    trainer.step(batch())
    trainer.save(path)
    assert start.keys() - load_file(path).keys() == {"body.0.weight", "unused"}
    with pytest.raises(ortgrad.OrtgradError, match=r"lacks 'body\.0\.weight', which the model"):
        ortgrad.load_state(onnx.load(folder / "eval.onnx"), path, outputs="logits")
    ortgrad.load_state(eager[0], path, optimizer=eager[1])
    assert_equals(trainer, eager[0], tmp_path)

    save_file(start | {"body.0.weight": start["body.0.weight"] + 1}, path)
    trainer.load(path)
    trainer.save(path)
    assert start.keys() - load_file(path).keys() == {"unused"}


def test_an_earlier_checkpoint_brings_back_its_frozen_weights(exported, tmp_path):
    trainer = standard(exported[0])
    trainer.save(tmp_path / "checkpoint.safetensors")
    start = state_of(trainer, tmp_path)
    save_file(start | {"body.0.weight": start["body.0.weight"] + 1}, tmp_path / "other.safetensors")
    trainer.load(tmp_path / "other.safetensors")
    trainer.load(tmp_path / "checkpoint.safetensors")
    assert_identical(state_of(trainer, tmp_path), start)


def test_saving_in_the_middle_of_a_step_leaves_the_folder_usable(tmp_path):
    trainer = standard(export(tmp_path))
    trainer.accumulate(examples())
    with pytest.raises(ortgrad.OrtgradError, match="Finish the step first"):
        trainer.save(tmp_path / "state.safetensors")
    assert standard(tmp_path).steps == 0
    trainer.step(examples())
    trainer.save(tmp_path / "state.safetensors")
    assert standard(tmp_path).steps == 1


def test_saving_over_the_folder_s_state_keeps_the_frozen_weights(exported, tmp_path):
    for path in exported[0].iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    trainer = standard(tmp_path)
    trainer.step(batch())
    trainer.save(tmp_path / "state.safetensors")
    assert standard(tmp_path).steps == 1
    for write in (trainer.save, trainer.export):
        with pytest.raises(ortgrad.OrtgradError, match="never overwritten"):
            write(tmp_path / "eval.onnx")


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_bad_batch_changes_nothing(kernels, folder, tmp_path):
    trainer, good = ortgrad.Trainer(folder, kernels=kernels), examples()
    trainer.step(good | {"x": good["x"].tolist(), "target": good["target"].astype(np.uint8)})
    before = state_of(trainer, tmp_path)
    for change, message in [
        ({"X": 1}, "takes no 'X'"),
        ({"x": good["x"][:, :4]}, r"float32\[8, 4\], but the model takes float\[N,5\]"),
        ({"x": [["a"] * 5] * 8}, "but the model takes"),
        ({"x": [[1], [1, 2]]}, "not an array"),
        ({"target": good["target"] + 0.5}, "values that its type in the model, int64, lacks"),
        ({"target": good["target"][:1]}, "'N' has length 8 in 'x', but 1 in 'target'"),
        ({"target": good["target"] + 3}, "needs targets among the classes"),
    ]:
        with pytest.raises(ortgrad.OrtgradError, match=message):
            trainer.step(good | change)
    with pytest.raises(ortgrad.OrtgradError, match="lacks 'target'"):
        trainer.step({"x": good["x"]})
    with pytest.warns(RuntimeWarning, match="skipped: its loss is nan"):
        assert np.isnan(trainer.step(good | {"x": good["x"] * np.nan}))
    assert_identical(state_of(trainer, tmp_path), before)


def test_a_state_that_does_not_fit_changes_nothing(folder, tmp_path):
    trainer, path = standard(folder), tmp_path / "other.safetensors"
    before = state_of(trainer, tmp_path)
    moved = {name: np.array(data + 1) for name, data in before.items()}
    for state, metadata, message in [
        (moved | {"w3": moved["w2"]}, None, "no place for 'w3'"),
        (moved | {"w2": moved["w1"]}, None, r"'w2' is float32\[5, 64\]"),
        ({"w1": moved["w1"]}, None, "lacks 'b2'"),
        (moved, {"ortgrad.format": "3"}, "format 3.*upgrade"),
    ]:
        save_file(state, path, metadata)
        with pytest.raises(ortgrad.OrtgradError, match=message):
            trainer.load(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ortgrad.OrtgradError, match="as safetensors"):
        trainer.load(path)
    assert_identical(state_of(trainer, tmp_path), before)


def test_a_checkpoint_survives_a_write_that_fails(folder, tmp_path, monkeypatch):
    trainer, path = standard(folder), tmp_path / "checkpoint.safetensors"
    trainer.save(path)
    before = path.read_bytes()
    trainer.step(examples())

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(ortgrad.OrtgradError, match="No space left"):
        trainer.save(path)
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [before]


def test_bad_arguments(folder, tmp_path):
    for arguments, message in [
        ({"directory": tmp_path}, "not a training folder"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"kernels": "fast"}, "not 'fast'"),
        ({"seed": -1}, "`seed`"),
    ]:
        with pytest.raises(ortgrad.OrtgradError, match=message):
            ortgrad.Trainer(**{"directory": folder} | arguments)
    trainer = standard(folder)
    for rate in (-1, np.nan, "0.1", [0.1, 0.2]):
        with pytest.raises(ortgrad.OrtgradError, match="`lr` must be"):
            trainer.lr = rate
    with pytest.raises(ortgrad.OrtgradError, match="no output has that name"):
        trainer.evaluate(examples(), "z")


def test_it_says_so_if_kernels_cannot_be_generated(folder, monkeypatch):
    monkeypatch.setattr(ExportedCpu, "passes", None)
    with pytest.warns(UserWarning, match="runs on standard kernels"):
        trainer = ortgrad.Trainer(folder)
    assert trainer.step(examples()) == pytest.approx(standard(folder).step(examples()))


def test_a_second_start_comes_from_the_cache_and_follows_the_weights(tmp_path, monkeypatch):
    def losses(frozen_scale, **options):
        model = parse(CLASSIFIER, **SHAPES | {"w1": np.full((5, 64), frozen_scale, np.float32)})
        settings = {"optimizer": {"name": "sgd", "lr": 0.1}, "loss": "cross-entropy", "wrt": "*2"}
        if not (folder := tmp_path / str(frozen_scale)).exists():
            ortgrad.export_training(model, None, folder, **settings)
        trainer = ortgrad.Trainer(folder, **options)
        return [trainer.step(examples()) for _ in range(3)]

    monkeypatch.setenv("ORTMODULE_CACHE_DIR", str(tmp_path / "cache"))
    first = losses(0.1)
    assert losses(0.3) == pytest.approx(losses(0.3, kernels="standard"), rel=1e-5)
    monkeypatch.setattr(ExportedCpu, "passes", None)
    with warnings.catch_warnings(action="error"):
        assert losses(0.1) == first


def test_a_folder_that_is_exported_again_is_not_mixed_with_the_old(tmp_path):
    trainer = standard(export(tmp_path), accumulate=2)
    export(tmp_path, loss="mse")
    for seed in range(4):
        trainer.step(examples(seed=seed))
    assert trainer.steps == 2
    with pytest.raises(ortgrad.OrtgradError, match="has changed"):
        trainer.evaluate(examples())
