"""Every command on an ONNX file, with no PyTorch. `nox -s no_torch` runs it in a bare venv."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

from tests.training.folders import CLASSIFIER, KERNELS, SHAPES, examples, parse

SCRIPT = """
import sys
sys.modules["torch"] = None
from ortgrad.cli import app
for line in sys.argv[1:]:
    assert not app(line.split(), standalone_mode=False), line
"""


def python(*arguments):
    return subprocess.run([sys.executable, "-c", *arguments], capture_output=True, text=True)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(CLASSIFIER, **SHAPES), "m.onnx")
    np.savez("data.npz", **examples(64))


@pytest.mark.parametrize("kernels", KERNELS)
def test_the_commands_work(kernels):
    done = python(
        SCRIPT,
        "ops",
        "ops m.onnx",
        "check m.onnx",
        "grad m.onnx",
        "train-graph m.onnx --loss cross-entropy -o out",
        f"train out --data data.npz --eval-data data.npz --kernels {kernels} -o t.onnx",
        "load-state m.onnx out/state.safetensors out/checkpoint.safetensors",
        "add-lora m.onnx --rank 2 -o lora.onnx",
        "merge-lora lora.onnx",
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "Agrees with finite differences" in done.stdout
    assert load_file("out/checkpoint.safetensors")["optimizer.step"] == 2


@pytest.mark.slow
def test_doctor_trains():
    done = python(SCRIPT, "doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(text in done.stdout for text in ("step on cpu", "PyTorch is not installed"))


@pytest.mark.slow
def test_an_optimizer_that_needs_pytorch_says_so():
    done = python(SCRIPT, "train-graph m.onnx --loss mse --optimizer rmsprop")
    assert "Error: The optimizer rmsprop needs PyTorch" in done.stderr


@pytest.mark.parametrize(
    "name",
    [
        "ORTModule",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("TrainStep", "check", "export_gradients")
        ),
    ],
)
def test_a_name_that_needs_pytorch_says_so(name):
    done = python(f"import sys; sys.modules['torch'] = None; from ortgrad import {name}")
    assert f"ortgrad.{name} needs PyTorch, which is not installed" in done.stderr.splitlines()[-1]
