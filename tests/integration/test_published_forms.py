"""MiniLM, published and in other forms, in default sessions. `nox -s lora` runs these."""

import copy
import functools
import warnings

import numpy as np
import onnx
import onnx_ir
import pytest
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from transformers import AutoTokenizer

import ortgrad
from ortgrad.export.onnx_model.preparation import without_rounding
from ortgrad.export.onnx_model.weights import is_weight
from tests.integration.test_published_files import MINILM, SENTENCES
from tests.onnx_check import run
from tests.quantized_models import Batches, cosine, distance, train

pytestmark = pytest.mark.slow

OUTPUT = "last_hidden_state"


@functools.cache
def batch():
    tokens = AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="np")
    return dict(tokens)


@functools.cache
def published(name="model"):
    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))


def statically_quantized(path, **settings):
    source = onnx.version_converter.convert_version(published(), 13)
    options = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": True}
    quantization.quantize_static(source, path, Batches([batch()]), **options, **settings)
    return onnx.load(path)


FORMS = {
    "float": lambda path: published(),
    "int8": lambda path: published("model_quantized"),
    "qdq": statically_quantized,
    "qlinear": functools.partial(
        statically_quantized,
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
    ),
    "fp16": lambda path: convert_float_to_float16(copy.deepcopy(published()), keep_io_types=True),
}


@pytest.fixture(scope="module", params=FORMS)
def form(request):
    return request.param


@pytest.fixture(scope="module")
def model(form, tmp_path_factory):
    return FORMS[form](tmp_path_factory.mktemp(form) / "model.onnx")


def output(model):
    return run(model, batch(), optimize=True)[OUTPUT]


@functools.cache
def in_float(wrt):
    return run(ortgrad.differentiate(published(), wrt=wrt), None)


def test_its_gradients_are_the_float_model_s(form, model):
    def weights(model):
        held = onnx_ir.from_proto(model).graph.initializers
        # A key's bias shifts every score of a row alike, so its gradient is only rounding.
        return {name for name, x in held.items() if is_weight(x) and not name.endswith("key.bias")}

    wrt, y = sorted(weights(model) & weights(published())), output(model)
    cotangent = np.random.default_rng(0).standard_normal(y.shape).astype(np.float32)
    # Nothing reads the outputs at padding, and rounding the weights alone changes those outright.
    cotangent *= batch()["attention_mask"][..., None]
    feeds = batch() | {f"{OUTPUT}.grad": cotangent}
    expected = in_float(tuple(sorted(weights(published()))))(feeds)

    def cosines(model):
        """The cosine of all the gradients together, and that of the worst one."""
        with warnings.catch_warnings(action="error"):
            actual = run(ortgrad.differentiate(model, wrt=wrt), feeds, optimize=True)
        pairs = [[side[f"{name}.grad"].ravel() for side in (actual, expected)] for name in wrt]
        whole = cosine(*map(np.concatenate, zip(*pairs, strict=True)))
        return whole, min(cosine(*pair) for pair in pairs), actual[OUTPUT]

    whole, worst, values = cosines(model)
    print(f"{form}: {len(wrt)} weights, cosine {whole:.3f}, and {worst:.3f} at worst")
    assert len(wrt) >= 56
    assert distance(values, y) < 1e-3
    assert whole > 0.8
    if form in ("qdq", "qlinear"):
        # Fixed ranges round the activations so coarsely that single gradients stray further.
        _, worst, _ = cosines(onnx_ir.to_proto(without_rounding(onnx_ir.from_proto(model))))
        print(f"{form}, with only its weights rounded: {worst:.3f} at worst")
    assert worst > 0.8


@pytest.mark.filterwarnings("ignore:`wrt` matches", "ignore:The quantised weights")
@pytest.mark.parametrize("adapted", [False, True], ids=["weights", "adapters"])
def test_its_loss_falls_in_ten_steps(form, model, adapted, tmp_path):
    model = ortgrad.add_lora(model) if adapted else model
    optimizer = {"name": "adamw", "lr": 1e-4 if form in ("float", "fp16") and not adapted else 1e-3}
    ortgrad.export_training(model, None, tmp_path, optimizer=optimizer, loss="mse")
    target = np.roll(output(model), 1, 0)
    losses, state = train(tmp_path, batch() | {"target": target}, 11)
    tuned = ortgrad.load_state(model, state)
    after = np.mean((output(ortgrad.merge_lora(tuned) if adapted else tuned) - target) ** 2)
    print(f"{form}: {np.round(losses, 4)}, and {after:.4f} once loaded")
    assert all(np.diff(losses) < 0)
    assert after < losses[-1] * 1.02
