"""The digits CNN, trained from its files. `nox -s files` runs these."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

import ortgrad
from examples.export_digits import Digits
from ortgrad.demo import load_data
from tests.export.hosts import Training, eager_step

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_it_trains_with_only_the_runtime_numpy_and_safetensors(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "export_digits.py", tmp_path], check=True)
    venv.create(tmp_path / "bare", with_pip=True)
    python = [tmp_path / "bare" / ("Scripts" if os.name == "nt" else "bin") / "python", "-I"]
    install = ["-m", "pip", "install", "-q", "onnxruntime", "numpy", "safetensors"]
    subprocess.run([*python, *install], check=True)
    script = [*python, EXAMPLES / "train_without_pytorch.py", tmp_path]
    last = subprocess.run(script, check=True, capture_output=True, text=True).stdout.splitlines()[
        -1
    ]
    print(last)
    _, images, _, labels = load_data()
    model = ortgrad.load_state(Digits(), tmp_path / "trained.safetensors").eval()
    accuracy = (model(images, labels)["logits"].argmax(1) == labels).float().mean()
    assert accuracy > 0.97
    assert last.endswith(f"{accuracy:.1%}")


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.01),
    "momentum": lambda p: torch.optim.SGD(p, lr=0.003, momentum=0.9, weight_decay=1e-3),
    "nesterov": lambda p: torch.optim.SGD(p, lr=0.003, momentum=0.9, nesterov=True),
    "adam": lambda p: torch.optim.Adam(p, lr=1e-3),
    "adamw": lambda p: torch.optim.AdamW(p, lr=1e-3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fifty_steps_without_dropout_equal_torch_optim(name, tmp_path):
    torch.manual_seed(0)
    images, _, labels, _ = load_data()
    model = Digits()
    model.net[8].p = 0.0
    optimizer = OPTIMIZERS[name](model.parameters())
    ortgrad.export_training(model, (images[:32], labels[:32]), tmp_path, optimizer=optimizer)
    files, gaps = Training(tmp_path), []
    for picks in torch.randint(len(images), (50, 32)):
        x, y = images[picks], labels[picks]
        expected = eager_step(lambda *batch: model(*batch)["loss"], optimizer, x, y)
        gaps.append(abs(files.step(images=x, labels=y) - expected))
    # A bias before a batch norm has only rounding for its gradient, which Adam magnifies.
    weights = [(key, w.detach()) for key, w in model.named_parameters() if key.endswith("weight")]
    apart = max((torch.from_numpy(files.state[key]) - w).norm() / w.norm() for key, w in weights)
    print(f"{name}: losses within {max(gaps):.0e}, and weights within {apart:.0e} of their norm")
    # Rounding moves units across ReLU's kink. Eager in float32 and in float64 already differs by a
    # tenth of these bounds.
    assert max(gaps) < 1e-3
    assert apart < 1e-2
