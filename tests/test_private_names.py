"""If PyTorch drops a private name, only the features that need it fail, and the user is told."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ortgrad.torch_internals
from ortgrad.private_names import NAMES, Feature

PACKAGE = Path(ortgrad.__file__).parent
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def outcomes(paths):
    command = [sys.executable, "-m", "tests.renamed", *paths]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    results = dict(map(json.loads, done.stdout.splitlines()))
    assert list(results) == list(paths), done.stderr
    return results


def verify(path, results):
    needs = NAMES.get(path, Feature(0))
    for name, feature, verb in [
        ("warn", Feature.WRAPPER, "warned"),
        ("never", Feature.WRAPPER, "refused"),
        ("TrainStep", Feature.TRAIN_STEP, "refused"),
        ("export", Feature.EXPORT, "refused"),
    ]:
        expected = f"{verb}: .*has no .*{re.escape(path)}" if needs & feature else "worked"
        assert re.match(expected, results[name]), (path, name, results[name])
    for name in ("import", "checkpoint"):
        assert results[name].startswith(("worked", "warned")), (path, name, results[name])


@forks
def test_a_sample_of_names():
    base = "torch.utils._python_dispatch.TorchDispatchMode"
    setting = "torch._dynamo.config.allow_rnn"
    results = outcomes([base, "torch._dynamo.exc.UserError", setting])
    for path, features in results.items():
        verify(path, features)
    assert setting in results[setting]["import"]


@forks
@pytest.mark.slow
def test_every_name():
    operators = ["_safe_softmax", "_unsafe_masked_index", "_upsample_bilinear2d_aa"]
    for path, results in outcomes([*NAMES, *(f"torch.ops.aten.{op}" for op in operators)]).items():
        verify(path, results)


def test_only_the_internals_modules_use_private_torch_modules():
    """Paths in strings are allowed, and so are the indented imports for the type checker."""
    direct = re.compile(r"""(?<!["'\w.`])torch(\.\w+)*\._[a-zA-Z]|^from torch\S* import _""")
    for file in PACKAGE.rglob("*.py"):
        if file.name != "dynamo_internals.py":
            for line in file.read_text().splitlines():
                allowed = file.name == "torch_internals.py" and re.search("    from |_level", line)
                assert allowed or not direct.search(line), (file, line)
