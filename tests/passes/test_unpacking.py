"""Packed weights stay packed in a session with ONNX Runtime's defaults."""

import numpy as np
import onnx
import onnxruntime
import pytest

import ortgrad
from tests.onnx_check import normal, run
from tests.quantized_models import build, distance, mostly_slow, quantize, sample

LAYERS = (
    "(float[%s, 320] x) => (float[%s, 320] y) { h = MatMul(x, v) t = Tanh(h) y = MatMul(t, w) }"
)
FORMS = ["nbits", "symmetric nbits", "bnb4", "qdq in 4 bits"]
FORMS += ["dynamic", "fused dynamic", "qdq", "qlinear"]
CASES = [(form, rows) for form in FORMS for rows in ("n", "3")]


@pytest.mark.parametrize(
    ("form", "rows"), mostly_slow(CASES, ("symmetric nbits", "3"), ("dynamic", "n"))
)
def test_loading_makes_no_float_copy(form, rows, tmp_path):
    """The two layers have the same shape, so their gradients share constants."""
    weights = {name: normal(320, 320, seed=i) / 16 for i, name in enumerate("vw")}
    base = quantize(build(LAYERS % (rows, rows), **weights), form)
    model = ortgrad.differentiate(base)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert onnx.load(tmp_path / "loaded.onnx").ByteSize() < 1.3 * base.ByteSize()
    feeds = sample(base)
    feeds["y.grad"] = normal(*feeds["x"].shape)
    assert distance(session.run(["x.grad"], feeds)[0], run(model, feeds)["x.grad"]) < 0.01


def test_an_empty_batch():
    base = quantize(build(LAYERS % ("n", "n"), v=(320, 320), w=(320, 320)), "nbits")
    nothing = np.zeros((0, 320), np.float32)
    found = run(ortgrad.differentiate(base), {"x": nothing, "y.grad": nothing}, optimize=True)
    assert found["x.grad"].shape == (0, 320)
