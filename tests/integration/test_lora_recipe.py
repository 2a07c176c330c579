"""The commands of docs/lora.md on SmolLM2 in int4, in a venv with no PyTorch. See `nox -s lora`."""

import os
import re
import shutil
import subprocess
import sys
import venv

import pytest

from tests.integration.published import smollm2
from tests.tables import DOCS

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="bash, wait4")]

SAMPLE = re.compile(r"^```(py|bash)\n(.*?)^```", re.DOTALL | re.MULTILINE)
TAUGHT = "Marisol Quenby keeps it, with a goose named Tuppence."
# A child's peak starts at its parent's size, so a small process has to start the command.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def test_the_documented_commands_teach_an_answer(tmp_path):
    venv.create(tmp_path / "bare", with_pip=True)
    path = f"{tmp_path / 'bare/bin'}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "PYTHONPATH": ""}

    def run(*command):
        """What it prints, and its peak resident memory."""
        command = ["python", "-c", MEASURED, *command]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        text, _, peak = done.stdout.rstrip().rpartition("\n")
        return text, int(peak)

    run("pip", "install", "-q", f"{DOCS.parent}[onnx]", "onnxruntime-genai")
    run("python", "-c", "import importlib.util as u; assert not u.find_spec('torch')")
    shutil.copytree(smollm2(), tmp_path / "smollm2")
    (_, prepare), (_, commands), (_, generate) = SAMPLE.findall((DOCS / "lora.md").read_text())
    assert TAUGHT not in run("python", "-c", generate.replace('"tuned"', '"smollm2"'))[0]

    run("python", "-c", prepare)
    for command in commands.splitlines():
        peak = run("bash", "-ec", command)[1]
        print(f"{peak / 1e6:5.0f} MB: {command}")
        assert peak < 1.2e9
    checkpoint = (tmp_path / "tuning/checkpoint.safetensors").stat().st_size
    print(f"The checkpoint has {checkpoint / 1e6:.1f} MB.")
    assert checkpoint < 20e6
    assert TAUGHT in run("python", "-c", generate)[0]

    tuned = tmp_path / "tuned/model.onnx"
    run("ortgrad", "merge-lora", tuned, "-o", "merged.onnx")
    sizes = [file.stat().st_size / 1e6 for file in (tuned, tmp_path / "merged.onnx")]
    print("The model has {:.0f} MB with its adapters, and {:.0f} MB merged.".format(*sizes))
    (tmp_path / "merged.onnx").replace(tuned)
    assert TAUGHT in run("python", "-c", generate)[0]
