"""Small float models, and each form in which ONNX Runtime's own quantisers write them."""

import functools
import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization as q
from safetensors.numpy import load_file

from tests.onnx_check import run

_GRAPHS = {
    "mlp": (
        """(float[n, 5, 32] x) => (float[n, 8] y) {
            a = MatMul(x, w1) b = Add(a, b1) c = Sigmoid(b) d = MatMul(c, w2) e = Mul(d, x)
            f = Softmax(e) g = Concat<axis = 2>(f, d) h = Flatten(g) y = Gemm<transB = 1>(h, w3, b3)
        }""",
        {"w1": (32, 48), "b1": (48,), "w2": (48, 32), "w3": (8, 320), "b3": (8,)},
    ),
    "cnn": (
        """(float[n, 4, 8, 8] x) => (float[n, 8] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1) b = Relu(a)
            c = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(b)
            d = Conv<group = 2>(c, w2) e = LeakyRelu<alpha = 0.5>(d) f = Add(e, c)
            g = MaxPool<kernel_shape = [2, 2]>(f) h = GlobalAveragePool(g) i = Flatten(h)
            y = Gemm(i, w3, b3)
        }""",
        {"w1": (16, 4, 3, 3), "b1": (16,), "w2": (16, 8, 1, 1), "w3": (16, 8), "b3": (8,)},
    ),
    "lstm": (
        """(float[n, 5, 32] x) => (float[n, 2, 5, 8] y) {
            y = LSTM<hidden_size = 8, direction = "bidirectional">(x, w, r, b)
        }""",
        {"w": (2, 32, 32), "r": (2, 32, 8), "b": (2, 64)},
    ),
    "attention": (
        """(float[n, 5, 32] x) => (float[n, 5, 32] y) {
            y = com.microsoft.Attention<num_heads = 2>(x, w, b)
        }""",
        {"w": (32, 96), "b": (96,)},
    ),
}


def build(graph, opset=17, **weights):
    """A weight is an array, or the shape of a random one."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> g '
    model, rng = onnx.parser.parse_model(header + graph), np.random.default_rng(0)
    for name, data in weights.items():
        if isinstance(data, tuple):
            data = (rng.standard_normal(data) * 0.2).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(data), name))
    for number, node in enumerate(model.graph.node):
        node.name = f"/layer.{number}/{node.op_type}"
    return model


def float_model(kind, opset=17):
    graph, weights = _GRAPHS[kind]
    return build(graph, opset, **weights)


def sample(model, seed=0, size=6):
    kind = model.graph.input[0].type.tensor_type
    shape = [dim.dim_value or size for dim in kind.shape.dim]
    x = np.random.default_rng(seed).standard_normal(shape)
    return {"x": x.astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))}


class Batches(q.CalibrationDataReader):
    def __init__(self, batches):
        self._batches = iter(batches)

    def get_next(self):
        return next(self._batches, None)


def _static(source, target, **settings):
    batches = Batches(sample(onnx.load(source), seed) for seed in range(4))
    q.quantize_static(source, target, batches, reduce_range=True, **settings)


def _fused(source, target):
    """As a session saves a dynamically quantised model that it has optimised."""
    import onnxruntime

    q.quantize_dynamic(source, source, reduce_range=True, per_channel=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)


def _four_bits(source, target, **settings):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16, **settings)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def _bnb4(source, target):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(onnx.load(source), 1, 16)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


_UNSIGNED = {"activation_type": q.QuantType.QUInt8, "quant_format": q.QuantFormat.QOperator}
FORMS = {
    "dynamic": functools.partial(q.quantize_dynamic, weight_type=q.QuantType.QUInt8),
    "fused dynamic": _fused,
    "qdq": _static,
    "qdq by channel": functools.partial(_static, per_channel=True),
    "qdq of float weights": functools.partial(_static, extra_options={"AddQDQPairToWeight": True}),
    "qdq in 16 bits": functools.partial(
        _static, activation_type=q.QuantType.QUInt16, extra_options={"UseQDQContribOps": True}
    ),
    "qlinear": functools.partial(_static, **_UNSIGNED),
    "qlinear by channel": functools.partial(_static, per_channel=True, **_UNSIGNED),
    "nbits": _four_bits,
    "symmetric nbits": functools.partial(_four_bits, is_symmetric=True),
    "qdq in 4 bits": functools.partial(_four_bits, quant_format=q.QuantFormat.QDQ),
    "bnb4": _bnb4,
}
_STATIC = [form for form in FORMS if form.startswith(("qdq", "qlinear")) and "4" not in form]
CASES = [("mlp", form) for form in FORMS] + [("cnn", form) for form in ("dynamic", *_STATIC)]


@functools.cache
def quantized(kind, form, opset=17):
    return quantize(float_model(kind, opset), form)


def quantize(model, form):
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, target = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
            onnx.save(model, source)
            FORMS[form](source, target)
            result = onnx.load(target)
            result.graph.ClearField("value_info")  # Many published files declare no inner shapes.
            return result
    finally:
        logging.disable(logging.NOTSET)


def cosine(a, b):
    a, b = (np.asarray(x, np.float64).ravel() for x in (a, b))
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))


def distance(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def result(model, feeds, optimize=True):
    return run(model, feeds, optimize)["y"]


def train(folder, batch, steps):
    """The losses and the state, from the documented loop in a default session."""
    step, losses = run(onnx.load(folder / "train.onnx"), None, optimize=True), []
    state = load_file(folder / "state.safetensors")
    for _ in range(steps):
        results = step(batch | state)
        losses.append(float(results.pop("loss")))
        state |= {name.removesuffix(".next"): value for name, value in results.items()}
    return losses, state


def mostly_slow(cases, *quick):
    """Parameters of which the default run takes only a few."""
    return [pytest.param(*case, marks=[pytest.mark.slow] * (case not in quick)) for case in cases]
