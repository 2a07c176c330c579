"""`ortgrad train`."""

import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import ortgrad
from ortgrad.cli import app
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

CHECKPOINT = Path("out/checkpoint.safetensors")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export("out", WITH_DROPOUT)
    np.savez("data.npz", **examples(50))


def run(line, code=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def train(line="", code=0):
    return run(f"train out --data data.npz --kernels standard {line}", code)


def test_it_learns_reports_and_writes_the_model():
    held_out = examples(45, seed=1)
    held_out["target"][:20] = -100  # The mean is over labels, not over batches.
    save_file(held_out | {"weights": np.ones(45)}, "test.safetensors")
    np.savez_compressed("data.npz", **examples(200), names=np.array(["a", "b"]))
    output = train("--eval-data test.safetensors --epochs 4 --batch-size 16 --lr 0.02 -o m.onnx")
    losses = [float(line.split()[-1]) for line in output.splitlines() if "held-out" in line]
    assert len(losses) == 5 and losses[-1] < losses[0] / 3
    assert "no input for names" in output and "no input for weights" in output
    trainer = ortgrad.Trainer("out", kernels="standard")
    trainer.load(CHECKPOINT)
    assert (trainer.steps, trainer.lr) == (52, pytest.approx(0.02))
    assert trainer.evaluate(held_out)["loss"] == pytest.approx(losses[-1], abs=1e-4)
    assert [x.name for x in onnx.load("m.onnx").graph.input] == ["x"]


def test_an_epoch_takes_each_example_once():
    export("out", optimizer={"name": "sgd", "lr": 1}, accumulate=99)
    train("--batch-size 10")
    whole = ortgrad.Trainer("out", kernels="standard")
    whole.step(examples(50), wait=False)
    whole.save("whole.safetensors")
    for name, data in load_file("whole.safetensors").items():
        np.testing.assert_allclose(load_file(CHECKPOINT)[name], data, atol=1e-6)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_an_interrupted_run_resumes_to_the_same_bits(number, kernels, monkeypatch):
    line = f"--epochs 3 --batch-size 8 --accumulate 2 --seed 5 --resume --kernels {kernels}"
    train(f"{line} --checkpoint unbroken.safetensors")
    step, calls = ortgrad.Trainer.step, itertools.count(1)

    def interrupted(*args, **kwargs):
        if next(calls) in (3, 6):
            signal.raise_signal(number)
        return step(*args, **kwargs)

    monkeypatch.setattr(ortgrad.Trainer, "step", interrupted)
    assert "Stopped after step 3" in train(line, 128 + number)
    assert "Stopped after step 6" in train(line, 128 + number)
    assert "after step 6" in train(line)
    assert_identical(load_file(CHECKPOINT), load_file("unbroken.safetensors"))


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits():
    line = "train out --data data.npz --steps 1500 --batch-size 8 --resume"
    run(f"{line} --checkpoint unbroken.safetensors")
    command = [sys.executable, "-m", "ortgrad", *line.split(), "--save-every", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while not CHECKPOINT.exists() and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    assert 0 < load_file(CHECKPOINT)["optimizer.step"] < 1500
    run(line)
    assert_identical(load_file(CHECKPOINT), load_file("unbroken.safetensors"))


def test_a_checkpoint_is_never_lost_or_taken_for_another_run_s():
    train()
    first = CHECKPOINT.read_bytes()
    assert "another --batch-size" in train("--resume --batch-size 7", 1)
    np.savez("data.npz", **examples(50, seed=1))
    assert "another --data" in train("--resume", 1)
    assert "kept as out/checkpoint.step-2.safetensors" in train(f"--state {CHECKPOINT}")
    assert Path("out/checkpoint.step-2.safetensors").read_bytes() == first
    assert load_file(CHECKPOINT)["optimizer.step"] == 4


def test_a_model_with_a_fixed_batch_size():
    export("out", CLASSIFIER.replace("N,", "16,"))
    assert "for 3 steps" in train()
    assert "only batches of 16" in train("--batch-size 8", 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A batch was skipped")
def test_bad_input_writes_nothing():
    good = examples(50)
    for arrays, message in [
        (
            {"x": good["x"], "y": good["target"]},
            "lacks 'target', which the model takes. It also has 'y'",
        ),
        (good | {"target": good["target"][1:]}, "'x' has 50, 'target' has 49"),
        (good | {"x": good["x"][:, 1:]}, "the model takes float[N,5]"),
        (good | {"x": good["x"].astype(object)}, "has objects"),
        (good | {"target": good["target"] + 1}, "targets among the classes"),
        (good | {"x": good["x"] * np.nan}, "nothing was learnt"),
        (examples(0), "no examples"),
    ]:
        np.savez("data.npz", **arrays)
        assert message in train("--batch-size 50", 1)
    np.savez("data.npz", **good)
    Path("cut.npz").write_bytes(Path("data.npz").read_bytes()[:500])
    for line, message in [
        ("--data cut.npz", "cut short"),
        ("--data absent.npz", "No such file"),
        ("--epochs 1 --steps 1", "not both"),
        ("-o data.npz", "never overwritten"),
        ("--checkpoint out/state.safetensors", "never overwritten"),
        ("-o data.npz/m.onnx", "Cannot write"),
    ]:
        assert message in train(line, 1)
    assert sorted(os.listdir("out")) == ["eval.onnx", "state.safetensors", "train.onnx"]


def test_train_graph_says_what_it_will_train():
    onnx.save(parse(CLASSIFIER, **SHAPES), "m.onnx")
    output = run("train-graph m.onnx --loss cross-entropy --wrt *2 --share-frozen --accumulate 2")
    assert "195 parameters in 2 weights; 1,280 bytes stay frozen" in output
    assert "[64, 3]" in output and "w1" not in output
    assert "x float[N,5], target int64[N]" in output


def test_a_recurrent_state_and_a_setting_are_batched_by_their_shapes():
    text = """(float[?, 3] x, float[2, ?, 3] state, float[1] gain, int64 rate) => (float[?, 3] y) {
        h = ReduceSum<axes=[0], keepdims=0>(state)  s = Add(x, h)  g = Mul(s, gain)  y = Mul(g, w)
    }"""
    model, optimizer = parse(text, 12, w=np.zeros(3, "f")), {"name": "sgd", "lr": 0.1}
    ortgrad.export_training(model, None, "out", optimizer=optimizer, loss="mse")
    x, *state = np.random.default_rng(0).standard_normal((3, 50, 3))
    np.savez("data.npz", x=x, state=state, gain=[0.5], rate=8000, target=x + sum(state))
    train("--epochs 30 --batch-size 10")
    np.testing.assert_allclose(load_file(CHECKPOINT)["w"], 2, atol=0.01)


def test_the_steps_before_a_bad_batch_are_kept():
    data = examples(50)
    data["target"][25] = 3
    np.savez("data.npz", **data)
    assert "Step 3 failed" in train("--batch-size 10 --no-shuffle", 1)
    assert load_file(CHECKPOINT)["optimizer.step"] == 2


def test_a_step_that_fails_midway_leaves_no_gradients_in_the_checkpoint():
    data = examples(50)
    data["target"][35] = 3
    np.savez("data.npz", **data)
    line = "--batch-size 10 --accumulate 2 --no-shuffle"
    train(f"{line} --steps 1 --checkpoint one_step.safetensors")
    assert "Step 2 failed" in train(line, 1)
    assert_identical(load_file(CHECKPOINT), load_file("one_step.safetensors"))
