"""What the installed build can do, and what is said when it is the wrong one."""

import sys

import onnx_ir as ir
import pytest
import torch

import ortgrad
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import tensor
from ortgrad.passes.legalize import single_node_model
from ortgrad.runtime import ort as runtime
from ortgrad.runtime.kernel_support import has_kernel


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """Make these the only distributions on the path."""

    def install(*names):
        runtime.ort()
        for name in names:
            folder = tmp_path / f"{name.replace('-', '_')}-1.0.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        monkeypatch.setattr(sys, "path", [str(tmp_path)])

    return install


@pytest.mark.parametrize(
    ("builds", "advice"),
    [
        (["onnxruntime"], r"Provider\. Run `pip uninstall -y onnxruntime && pip install \S+-gpu`"),
        (
            ["onnxruntime", "onnxruntime-gpu"],
            "over each other. Run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install",
        ),
    ],
)
def test_cuda_tensors_never_train_on_the_cpu(builds, advice, installed, monkeypatch):
    installed(*builds)
    monkeypatch.setattr(runtime.ort(), "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(ortgrad.OrtgradError, match=advice):
        has_kernel(torch.device("cuda", 0), b"")


def test_what_is_left_of_a_build_after_removing_another(installed, monkeypatch):
    installed("onnxruntime-gpu")
    monkeypatch.setitem(sys.modules, "onnxruntime", type(sys)("onnxruntime"))
    with pytest.raises(
        ortgrad.OrtgradError, match="-y onnxruntime-gpu && pip install onnxruntime-gpu"
    ):
        runtime.ort.__wrapped__()


@pytest.mark.parametrize(
    ("op_type", "dtype", "expected"),
    [
        ("Exp", ir.DataType.FLOAT, True),
        ("Exp", ir.DataType.FLOAT16, False),  # It loads, between casts.
        ("Exp", ir.DataType.BFLOAT16, False),
        ("Exp", ir.DataType.INT64, False),
        ("Mish", ir.DataType.DOUBLE, False),
        ("HardSwish", ir.DataType.FLOAT, False),  # It loads, as its function's body.
    ],
)
def test_only_a_kernel_of_its_own_counts(op_type, dtype, expected):
    x = tensor("x", dtype, [2])
    node = Builder(ir.Graph([x], (), nodes=())).emit(op_type, x).producer()
    assert has_kernel(torch.device("cpu"), single_node_model(node, {"T": dtype})) == expected
