"""Files that the release wrote open whole, and go on as eager does."""

import pickle
import shutil
from pathlib import Path

import onnx
import pytest
import torch
from safetensors.numpy import load_file

import ortgrad
from tests.compatibility.model import MAX_GRAD_NORM, STEPS, Net, adamw, batch, start, train
from tests.eager_check import assert_same, compare
from tests.export.hosts import Training, eager_step, host
from tests.training.folders import KERNELS

RELEASE = Path(__file__).parent / "release"
TRAINED = RELEASE / "training/trained.safetensors"
LATER = range(STEPS, STEPS + 3)


@pytest.fixture
def eager():
    """The model and its optimizer, at the step where the files were written."""
    net, optimizer = start()
    train(net, optimizer, range(STEPS))
    return net, optimizer


def assert_same_weights(net, expected):
    assert_same(dict(net.state_dict()), dict(expected.state_dict()))


def test_a_whole_wrapper_trains(eager):
    wrapper = torch.load(RELEASE / "wrapper.pt", weights_only=False)
    assert isinstance(wrapper, ortgrad.ORTModule) and isinstance(wrapper, Net)
    assert_same_weights(wrapper, eager[0])
    compare(wrapper, eager[0], *batch(STEPS))
    assert wrapper.report().graphs[0].backward


def test_a_whole_wrapper_keeps_its_options():
    wrapper = torch.load(RELEASE / "wrapper.pt", weights_only=False)
    options = pickle.loads(pickle.dumps(wrapper))._backend.options
    assert (options.fallback, options.recompute) == ("never", True)
    assert (options.debug.log_level, options.debug.onnx_prefix) == (ortgrad.LogLevel.ERROR, "kept")


def test_a_checkpoint_resumes(eager):
    checkpoint, wrapper = torch.load(RELEASE / "checkpoint.pt"), ortgrad.ORTModule(Net())
    optimizer = adamw(wrapper)
    wrapper.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    train(wrapper, optimizer, LATER)
    train(*eager, LATER)
    assert_same_weights(wrapper, eager[0])


def test_a_train_step_resumes(eager):
    step, net = pickle.loads((RELEASE / "train_step.pickle").read_bytes())
    for data in map(batch, LATER):
        assert_same(step(*data), eager_step(*eager, *data, max_grad_norm=MAX_GRAD_NORM))
    assert_same_weights(net, eager[0])


def test_training_files_resume(eager):
    metadata = onnx.load(RELEASE / "training/train.onnx").metadata_props
    assert {entry.key: entry.value for entry in metadata}["ortgrad.format"] == "1"
    files = Training(RELEASE / "training")
    files.state = load_file(TRAINED)
    for x, labels in map(batch, LATER):
        expected = eager_step(*eager, x, labels, max_grad_norm=MAX_GRAD_NORM)
        assert_same(files.step(x=x, labels=labels), expected)
    files.assert_equals(eager[0])
    loss = files.evaluate({"x": x, "labels": labels} | files.state)["loss"]
    assert_same(torch.from_numpy(loss), eager[0].eval()(x, labels))


def test_a_trained_state_loads(eager):
    net = Net()
    ortgrad.load_state(net, TRAINED)
    assert_same_weights(net, eager[0])


def test_a_gradient_file_runs():
    net, (x, labels), cotangent = start()[0].eval(), batch(1), torch.tensor(0.7)
    found = host(RELEASE / "gradients.onnx")({"x": x, "labels": labels, "output.grad": cotangent})
    loss = net(x.requires_grad_(), labels)
    expected = [loss, *torch.autograd.grad(loss, [x, net.head.weight], cotangent)]
    assert_same([torch.from_numpy(y) for y in found.values()], expected)


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_trainer_starts_resumes_and_saves_from_training_files(kernels, eager, tmp_path):
    trainer = ortgrad.Trainer(RELEASE / "training", kernels=kernels)
    x, labels = batch(0)
    assert_same(torch.tensor(trainer.step({"x": x, "labels": labels})), start()[0](x, labels))
    trainer.load(TRAINED)
    with pytest.warns(RuntimeWarning, match="skipped"):
        trainer.step({"x": x * torch.nan, "labels": labels})
    for x, labels in map(batch, LATER):
        expected = eager_step(*eager, x, labels, max_grad_norm=MAX_GRAD_NORM)
        assert_same(torch.tensor(trainer.step({"x": x, "labels": labels})), expected)
    trainer.save(tmp_path / "later.safetensors")
    assert_same_weights(ortgrad.load_state(Net(), tmp_path / "later.safetensors"), eager[0])
    trainer.export(tmp_path / "model.onnx")
    data = {"x": x, "labels": labels}
    for found in (trainer.evaluate(data), host(tmp_path / "model.onnx")(data)):
        assert_same(torch.from_numpy(found["loss"]), eager[0].eval()(x, labels))
    with pytest.raises(ortgrad.OrtgradError, match="Export them again"):
        trainer.accumulate(data)


def test_a_partial_state_is_told_from_a_whole_one():
    model, state = onnx.load(RELEASE / "training/eval.onnx"), load_file(TRAINED)
    assert [x.name for x in ortgrad.load_state(model, state).graph.input] == ["x", "labels"]
    del state["body.0.weight"]
    with pytest.warns(UserWarning, match=r"lacks 'body\.0\.weight'"):
        ortgrad.load_state(model, state)
    del state["head.bias"]
    with pytest.raises(ortgrad.OrtgradError, match=r"lacks .*'head\.bias'"):
        ortgrad.load_state(model, state)


def test_a_format_from_the_future_is_refused(tmp_path):
    shutil.copytree(RELEASE / "training", tmp_path, dirs_exist_ok=True)
    for name in ("train.onnx", "eval.onnx"):
        model = onnx.load(tmp_path / name)
        onnx.helper.set_model_props(model, {"ortgrad.format": "3"})
        onnx.save(model, tmp_path / name)
    with pytest.raises(ortgrad.OrtgradError, match=r"format 3.*upgrade ortgrad"):
        ortgrad.Trainer(tmp_path)
    with pytest.raises(ortgrad.OrtgradError, match=r"format 3.*upgrade ortgrad"):
        ortgrad.load_state(model, TRAINED)
