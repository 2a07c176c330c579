"""`Trainer` on WebGPU, against the CPU. `nox -s webgpu` runs the slow ones."""

import sys
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import ortgrad
from benchmarks import workloads
from benchmarks.workloads import Classifier, MaxOverPoints, Residual
from ortgrad.cli import app
from ortgrad.runtime import webgpu
from tests.webgpu import driver

# A node that is left on the CPU makes a warning.
pytestmark = pytest.mark.filterwarnings("error:WebGPU has no kernel")
slow = pytest.mark.slow


def classifier(shape, *layers):
    return Classifier(*layers), lambda n: {
        "x": torch.randn(n, *shape),
        "labels": torch.arange(n) % 3,
    }


def mlp():
    return classifier([8], nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


def gpt(dropout=0.0):
    model = workloads.LanguageModel(50, 16, 2, 8)
    for block in model.blocks:
        block.drop.p = dropout
    return model, lambda n: {"tokens": (x := torch.randint(50, (n, 8))), "labels": x.roll(-1, 1)}


def resnet():
    stem = nn.Conv2d(3, 4, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return classifier([3, 12, 12], *stem, Residual(4, 4, 1), Residual(4, 8, 2), *head)


def pointnet():
    shared = nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 16)
    return classifier([32, 3], *shared, MaxOverPoints(), nn.ReLU(), nn.Linear(16, 4))


def exported(folder, build, optimizer=torch.optim.AdamW, **settings):
    """A function that makes a batch of a given size."""
    driver.require()
    model, make = build()
    optimizer = optimizer(model.parameters(), lr=3e-3)
    ortgrad.export_training(model, make(4), folder, optimizer=optimizer, **settings)
    return lambda n=4: {name: x.numpy() for name, x in make(n).items()}


def both(folder):
    return [ortgrad.Trainer(folder, device, kernels="standard") for device in ("cpu", "webgpu")]


@pytest.fixture
def sessions(monkeypatch):
    """Each WebGPU session that is opened, with the graph that it was given."""
    opened, load = [], onnxruntime.InferenceSession

    def recording(model, *args, **kwargs):
        session = load(model, *args, **kwargs)
        if webgpu.PROVIDER in session.get_providers():
            opened.append((session, onnx.load_from_string(model).graph))
        return session

    monkeypatch.setattr(onnxruntime, "InferenceSession", recording)
    return opened


def assert_only_sizes_are_on_the_cpu(session, graph):
    """No node there may read, however indirectly, the data of the batch or of the state."""
    parts = session.get_provider_graph_assignment_info()
    on_cpu = {n.name for part in parts if part.ep_name != webgpu.PROVIDER for n in part.get_nodes()}
    data = {x.name for x in graph.input}
    for node in graph.node:
        assert not any(attribute.HasField("g") for attribute in node.attribute), node.name
        if node.op_type.startswith("Random") or not data.isdisjoint(node.input):
            assert node.name not in on_cpu
            data.update(() if node.op_type == "Shape" else node.output)


@pytest.mark.parametrize(
    "build", [mlp, *(pytest.param(f, marks=slow) for f in (gpt, resnet, pointnet))]
)
def test_twenty_steps_of_adamw_follow_the_cpu(build, sessions, tmp_path):
    batch = exported(tmp_path, build, max_grad_norm=1.0)
    batches, (cpu, gpu) = [batch(4), batch(6)] * 10, both(tmp_path)
    expected, found = ([trainer.step(b) for b in batches] for trainer in (cpu, gpu))
    print(f"{build.__name__}: {np.abs(np.divide(found, expected) - 1).max():.1e} at worst")
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert found[-2] < found[0]
    expected, found = (trainer.evaluate(batches[0])["loss"] for trainer in (cpu, gpu))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert len(sessions) == 2
    for session, graph in sessions:
        assert_only_sizes_are_on_the_cpu(session, graph)


@slow
def test_a_checkpoint_moves_between_devices_and_batches_accumulate(tmp_path):
    batch = exported(tmp_path, mlp)
    batches, (cpu, gpu) = [batch() for _ in range(3)], both(tmp_path)
    gpu.step(batches[0])
    gpu.save(tmp_path / "checkpoint.safetensors")
    cpu.load(tmp_path / "checkpoint.safetensors")
    for trainer in (cpu, gpu):
        trainer.lr = 0.05
        trainer.accumulate(batches[1])
        trainer.step(batches[2])
    assert gpu.steps == 2
    assert gpu.step(batches[0]) == pytest.approx(cpu.step(batches[0]), rel=1e-5)


@slow
def test_a_bad_batch_leaves_the_state_whole(tmp_path):
    good = exported(tmp_path, mlp)()
    cpu, gpu = both(tmp_path)
    for label, cause in ((4, "indices in range"), (-1, "indices in range"), (2**32, "32 bits")):
        with pytest.raises(ortgrad.OrtgradError, match=cause):
            gpu.step(good | {"labels": np.array([0, 1, label, 2])})
    with pytest.warns(RuntimeWarning, match="skipped"):
        gpu.step(good | {"x": np.full_like(good["x"], np.inf)})
    ignoring = good | {"labels": np.array([0, -100, 1, 2])}
    for _ in range(2):
        assert gpu.step(ignoring) == pytest.approx(cpu.step(ignoring), rel=1e-5)


@slow
def test_dropout_is_drawn_on_the_device_from_the_seed(sessions, tmp_path):
    batch = exported(tmp_path, lambda: gpt(dropout=0.3))()

    def losses(seed):
        trainer = ortgrad.Trainer(tmp_path, "webgpu", seed=seed)
        trainer.lr = 0
        return [trainer.step(batch) for _ in range(2)]

    first = losses(0)
    assert losses(0) == first
    assert len({*first, *losses(1)}) == 4
    assert_only_sizes_are_on_the_cpu(*sessions[0])


@slow
@pytest.mark.parametrize("name", ["SGD", "RMSprop", "RAdam"])
def test_other_optimizers(name, tmp_path):
    warnings.filterwarnings("ignore", "WebGPU has no kernel")  # A traced optimizer's scalars.
    batch = exported(tmp_path, mlp, getattr(torch.optim, name))()
    expected, found = ([trainer.step(batch) for _ in range(10)] for trainer in both(tmp_path))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@slow
def test_what_has_no_kernel_runs_on_the_cpu_with_a_warning(tmp_path):
    def build():
        model, make = mlp()
        return model.double(), lambda n: (batch := make(n)) | {"x": batch["x"].double()}

    batch = exported(tmp_path, build)()
    with pytest.warns(UserWarning, match=r"run on the CPU.*Gemm"):
        cpu, gpu = both(tmp_path)
    for _ in range(3):
        assert gpu.step(batch) == pytest.approx(cpu.step(batch), rel=1e-12)


@slow
def test_the_command_trains(tmp_path):
    np.savez(tmp_path / "data.npz", **exported(tmp_path / "out", mlp)(16))
    words = ["train", tmp_path / "out", "--data", tmp_path / "data.npz", "--device", "webgpu"]
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_a_missing_plugin_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)
    with pytest.raises(ortgrad.OrtgradError, match=r"\[webgpu\] extra"):
        webgpu.adapter.__wrapped__()
