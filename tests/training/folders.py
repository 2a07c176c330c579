"""Small ONNX models and their training folders. It imports no PyTorch."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import ortgrad

# Generated kernels take seconds to compile, so by default few tests use them.
KERNELS = ["standard", pytest.param("generated", marks=pytest.mark.slow)]

CLASSIFIER = """(float[N, 5] x) => (float[N, 3] y) {
    h = MatMul(x, w1)  t = Tanh(h)  y = Gemm(t, w2, b2)
}"""
WITH_DROPOUT = """(float[N, 5] x) => (float[N, 3] y) {
    h = MatMul(x, w1)
    ratio = Constant<value_float=0.25>()  on = Constant<value=bool {1}>()
    t = Dropout(h, ratio, on)  y = Gemm(t, w2, b2)
}"""
SHAPES = {"w1": (5, 64), "w2": (64, 3), "b2": (3,)}


def parse(text, opset=20, **weights):
    """A weight is its data, or the shape of random data."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {text}')
    random = np.random.default_rng(0)
    for name, data in weights.items():
        if isinstance(data, tuple):
            data = random.normal(0, 0.3, data).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(data, name))
    return model


def weights_of(model):
    return {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}


def export(folder, text=CLASSIFIER, **options):
    options = {"optimizer": {"name": "adamw", "lr": 0.01}, "loss": "cross-entropy"} | options
    ortgrad.export_training(parse(text, **SHAPES), None, folder, **options)
    return folder


def examples(count=8, seed=0):
    x = np.random.default_rng(seed).standard_normal((count, 5)).astype(np.float32)
    return {"x": x, "target": x[:, :3].argmax(1)}


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    for name, data in expected.items():
        np.testing.assert_array_equal(found[name], data, name, strict=True)
