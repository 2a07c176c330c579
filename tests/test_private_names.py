"""A private name that PyTorch drops costs only the features that need it, and the user is told."""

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
    found = dict(map(json.loads, done.stdout.splitlines()))
    assert list(found) == list(paths), done.stderr
    return found


def verify(path, found):
    needs = NAMES.get(path, Feature(0))
    for name, feature, verb in [
        ("warn", Feature.WRAPPER, "warned"),
        ("never", Feature.WRAPPER, "refused"),
        ("TrainStep", Feature.TRAIN_STEP, "refused"),
        ("export", Feature.EXPORT, "refused"),
    ]:
        expected = f"{verb}: .*has no .*{re.escape(path)}" if needs & feature else "worked"
        assert re.match(expected, found[name]), (path, name, found[name])
    for name in ("import", "checkpoint"):
        assert found[name].startswith(("worked", "warned")), (path, name, found[name])


@forks
def test_a_sample_of_names():
    base = "torch.utils._python_dispatch.TorchDispatchMode"
    setting = "torch._dynamo.config.allow_rnn"
    found = outcomes([base, "torch._dynamo.exc.UserError", setting])
    for path, features in found.items():
        verify(path, features)
    assert setting in found[setting]["import"]


@forks
@pytest.mark.slow
def test_every_name():
    operators = ["_safe_softmax", "_unsafe_masked_index", "_upsample_bilinear2d_aa"]
    for path, found in outcomes([*NAMES, *(f"torch.ops.aten.{op}" for op in operators)]).items():
        verify(path, found)


def test_no_file_reaches_a_private_module_by_itself():
    """Paths in strings are looked up. Imports that only the type checker sees are indented."""
    direct = re.compile(r"""(?<!["'\w.`])torch(\.\w+)*\._[a-zA-Z]|^from torch\S* import _""")
    for file in PACKAGE.rglob("*.py"):
        if file.name != "dynamo_internals.py":
            for line in file.read_text().splitlines():
                allowed = file.name == "torch_internals.py" and re.search("    from |_level", line)
                assert allowed or not direct.search(line), (file, line)
