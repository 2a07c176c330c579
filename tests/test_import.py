import subprocess
import sys


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_importing_loads_no_heavy_library():
    code = "import sys, ortgrad; print({'torch', 'onnx', 'onnxruntime'} & set(sys.modules))"
    assert python(code).stdout.strip() == "set()"


def test_a_missing_runtime_gives_the_command_to_run():
    code = (
        "import sys; sys.modules['onnxruntime'] = None\n"
        "import torch, ortgrad; ortgrad.ORTModule(torch.nn.Linear(1, 1))"
    )
    message = python(code).stderr.splitlines()[-1]
    assert "OrtgradError" in message
    assert "pip install onnxruntime" in message
