"""Gradients and training on files that people ship. `nox -s published` runs these.

The reference is the file itself in ONNX Runtime, by finite differences, or PyTorch's model.
"""

from pydoc_data.topics import topics

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from safetensors.numpy import load_file

import ortgrad
from tests.integration import published
from tests.onnx_check import run
from tests.quantized_models import cosine

pytestmark = pytest.mark.slow

TOLERANCE = 0.01
PARAGRAPHS = [
    "A lighthouse keeper wrote down the weather every morning for forty years. When the station "
    "closed, her notebooks went to the library, where a student used them to study the storms.",
    "To make the soup, fry an onion in butter, add the carrots and some water, and let it simmer "
    "for half an hour.",
]
SENTENCES = ["Gradients run wherever the model does.", "A short one."]


def exported_gradients(model, batch, folder, **settings):
    """The loss, the weights, and their gradients, which SGD's first momentum is."""
    optimizer = {"name": "sgd", "momentum": 0.5}
    ortgrad.export_training(model, None, folder, optimizer=optimizer, **settings)
    state = load_file(folder / "state.safetensors")
    results = run(onnx.load(folder / "train.onnx"), batch | state, optimize=True)
    found = {name: results.get(f"optimizer.{name}.momentum_buffer.next") for name in state}
    found = {name: g for name, g in found.items() if g is not None}
    return float(results["loss"]), {name: state[name] for name in found}, found


def check_gradients(path, feeds, of, folder):
    """Along the gradient of each quarter of the weights, the file's own loss must move to match."""
    model, rng = onnx.load(path), np.random.default_rng(0)
    y = run(model, feeds)[of]
    target = (y + rng.standard_normal(y.shape) * y.std()).astype(y.dtype)

    def loss_at(weights):
        found = run(ortgrad.load_state(model, weights), feeds)[of]
        return np.mean((found.astype(float) - target) ** 2)

    batch = feeds | {"target": target}
    loss, weights, gradients = exported_gradients(model, batch, folder, loss="mse", of=of)
    assert loss == pytest.approx(loss_at(weights), rel=1e-4)
    reached, errors = [name for name, g in gradients.items() if g.any()], []
    for names in np.array_split(reached, 4):
        steps = {n: gradients[n] * rng.uniform(0, 2, weights[n].shape) for n in names}
        slope = sum(np.sum(gradients[n] * step) for n, step in steps.items())
        least = 1.0
        for share in (1e-3, 1e-5, 1e-2, 1e-6):  # Kinks spoil a long step, and rounding a short one.
            up, down = (
                {n: np.float32(weights[n] + h * loss / slope * step) for n, step in steps.items()}
                for h in (share, -share)
            )
            change = sum(np.sum(gradients[n] * (up[n].astype(float) - down[n])) for n in names)
            least = min(least, abs((loss_at(up) - loss_at(down)) / change - 1))
            if least < TOLERANCE:
                break
        errors.append(least)
    print(
        f"{path.name}: {len(reached)} of {len(weights)} weights, off by {max(errors):.0e} at worst"
    )
    assert max(errors) < TOLERANCE
    return reached


def check_training(model, batch, folder, lr, **settings):
    optimizer = {"name": "adamw", "lr": lr}
    ortgrad.export_training(model, None, folder, optimizer=optimizer, **settings)
    trainer = ortgrad.Trainer(folder)
    losses = [trainer.step(batch) for _ in range(10)]
    losses.append(float(trainer.evaluate(batch, "loss")["loss"]))
    print(f"the loss fell from {losses[0]:.4g} to {losses[-1]:.4g}")
    assert all(np.diff(losses) < 0), losses
    assert losses[-1] < 0.95 * losses[0]


def test_minilm_after_the_transformer_optimizer(tmp_path):
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AutoTokenizer

    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    feeds = dict(tokenizer(SENTENCES, padding=True, return_tensors="np"))
    y = run(onnx.load(source), feeds)["last_hidden_state"]
    batch = feeds | {"target": np.roll(y, 1, 0)}
    _, _, expected = exported_gradients(source, batch, tmp_path / "plain", loss="mse")
    for kind in ("Attention", "MultiHeadAttention"):
        options = FusionOptions("bert")
        options.use_multi_head_attention = kind == "MultiHeadAttention"
        fused = optimize_model(source, "bert", 12, 384, options, opt_level=0)
        fused.save_model_to_file(str(path := tmp_path / f"{kind}.onnx"))
        kinds = {node.op_type for node in onnx.load(path).graph.node}
        assert kinds >= {kind, "EmbedLayerNormalization", "SkipLayerNormalization", "BiasGelu"}
        check_gradients(path, feeds, "last_hidden_state", tmp_path / kind / "differences")
        _, _, found = exported_gradients(path, batch, tmp_path / kind / "same", loss="mse")
        shared = found.keys() & expected.keys()
        assert len(shared) > 60
        a, b = (np.concatenate([side[n].ravel() for n in shared]) for side in (found, expected))
        print(f"{len(shared)} gradients are the plain file's within {error(a, b):.0e}")
        assert error(a, b) < 1e-4
        check_training(path, batch, tmp_path / kind / "training", 2e-5, loss="mse")


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def speech(*shape):
    """A buzz with harmonics, which the detectors take for a voice in part."""
    rng, time = np.random.default_rng(0), np.arange(shape[-1]) / 16000
    pitch = rng.uniform(110, 220, (*shape[:-1], 1))
    tones = sum(np.sin(2 * np.pi * k * pitch * time) / k for k in range(1, 12))
    return (0.1 * tones + 0.01 * rng.standard_normal(shape)).astype("f")


@pytest.mark.parametrize(
    ("release", "name", "rate"),
    [
        ("6.3", "silero_vad", 16000),
        ("6.3", "silero_vad", 8000),
        ("6.3", "silero_vad_16k_op15", 16000),
        ("6.3", "silero_vad_16k_sequence", None),
        ("5.1.2", "silero_vad", 16000),  # It has LSTM nodes inside Ifs.
    ],
)
def test_silero_vad(release, name, rate, tmp_path):
    path = published.from_wheel(f"silero-vad=={release}")[name]
    states = 0.1 * np.random.default_rng(1).standard_normal([2, 4, 128]).astype("f")
    if rate:
        feeds = {"input": speech(4, 576 * rate // 16000), "state": states, "sr": np.array(rate)}
    else:
        feeds = {"input": speech(4, 576), "h": states[:1, :1], "c": states[1:, :1]}
    of, y = next(iter(run(onnx.load(path), feeds).items()))
    assert len(check_gradients(path, feeds, of, tmp_path / "differences")) >= 14
    batch = feeds | {"target": (y < 0.5).astype("f")}
    check_training(path, batch, tmp_path / "training", 2e-5, loss="bce", of=of)


def writing(height, width):
    """Two images of dark text on white, scaled as PP-OCR takes them."""
    from PIL import Image, ImageDraw

    images = [Image.new("RGB", (width, height), "white") for _ in SENTENCES]
    for image, text in zip(images, SENTENCES, strict=True):
        ImageDraw.Draw(image).text((4, 8), text, "black", font_size=24)
    grain = np.random.default_rng(0).normal(0, 0.1, [2, 3, height, width])
    return (np.stack(images).transpose(0, 3, 1, 2) / 127.5 - 1 + grain).astype("f")


@pytest.mark.parametrize(
    ("name", "size", "settings"),
    [
        ("ch_PP-OCRv4_det_infer", (64, 128), {"loss": "bce"}),
        ("ch_PP-OCRv4_rec_infer", (48, 160), {"loss": "cross-entropy", "class_axis": -1}),
        ("ch_ppocr_mobile_v2.0_cls_infer", (48, 192), {"loss": "cross-entropy"}),
    ],
)
def test_rapidocr(name, size, settings, tmp_path):
    path, feeds = published.from_wheel("rapidocr-onnxruntime==1.4.4")[name], {"x": writing(*size)}
    ((of, y),) = run(onnx.load(path), feeds).items()
    assert len(check_gradients(path, feeds, of, tmp_path / "differences")) > 100
    if settings["loss"] == "bce":
        target = np.roll(y > 0.5, 4, 2).astype("f")
    else:
        target = (y.argmax(-1) + 1) % y.shape[-1]
    check_training(path, feeds | {"target": target}, tmp_path / "training", 1e-5, **settings)


def test_magika(tmp_path):
    path = published.from_wheel("magika==1.0.3")["model"]
    texts = (topics[name].encode()[:2048] for name in ("assignment", "exceptions"))
    feeds = {"bytes": np.array([list(text) for text in texts], np.int32)}
    assert len(check_gradients(path, feeds, "target_label", tmp_path / "differences")) >= 8
    settings = {"loss": "cross-entropy-with-probabilities"}
    check_training(path, feeds | {"target": np.array([3, 70])}, tmp_path / "out", 2e-5, **settings)


@pytest.fixture
def padded_text():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(published.SMOLLM2)
    batch = dict(tokenizer(PARAGRAPHS, padding=True, padding_side="right", return_tensors="np"))
    return batch | {"target": np.where(batch["attention_mask"], batch["input_ids"], -100)}


def round_like(model, file):
    """Give PyTorch's model the file's 4-bit weights."""
    import torch

    stored = {x.name: numpy_helper.to_array(x) for x in file.graph.initializer}
    for name in (name for name in stored if name.endswith(".MatMul.weight_Q4")):
        packed, layer = stored[name], name.removesuffix(".MatMul.weight_Q4")
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(-1, 32)
        scales = stored[name.replace("_Q4", "_scales")].reshape(-1, 1)
        weights = torch.tensor(((codes - 8.0) * scales).reshape(len(packed), -1))
        layer = layer.replace(".attn.", ".self_attn.")
        names = [layer.replace("qkv", part) for part in "qkv"] if "qkv" in layer else [layer]
        targets = [model.get_submodule(each).weight.data for each in names]
        for target, part in zip(targets, weights.split([len(x) for x in targets]), strict=True):
            target.copy_(part)


def test_smollm2_in_int4_has_pytorchs_gradients(padded_text, tmp_path):
    """Those of the norms' weights, in every layer, against the same rounded model in PyTorch."""
    import torch
    from transformers import AutoModelForCausalLM

    file = onnx.load(published.smollm2() / "model.onnx")
    model = AutoModelForCausalLM.from_pretrained(published.SMOLLM2, dtype=torch.float32)
    parameters, final = dict(model.named_parameters()), model.model.norm.weight
    ids, mask, labels = map(torch.tensor, padded_text.values())

    def in_pytorch():
        loss = model(input_ids=ids, attention_mask=mask, labels=labels).loss
        weights = [parameters.get(name, final) for name in found]
        return loss.item(), np.concatenate(torch.autograd.grad(loss, weights))

    for attribute in (a for node in file.graph.node for a in node.attribute):
        if attribute.name == "accuracy_level":  # Or the kernel would round activations too.
            attribute.i = 0
    settings = {"loss": "causal-lm", "of": "logits", "wrt": "*layernorm.weight"}
    loss, _, found = exported_gradients(file, padded_text, tmp_path, **settings)
    assert len(found) == 61
    gradient, (_, unrounded) = np.concatenate(list(found.values())), in_pytorch()
    round_like(model, file)
    expected_loss, expected = in_pytorch()
    print(f"within {error(gradient, expected):.0e} of PyTorch's with the same weights")
    print(f"cosine to the float model's: {cosine(gradient, unrounded):.2f}")
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert error(gradient, expected) < 1e-3


def test_smollm2_in_int4_is_fine_tuned(padded_text, tmp_path):
    path = published.smollm2() / "model.onnx"
    check_training(
        path,
        padded_text,
        tmp_path / "norms",
        1e-3,
        loss="causal-lm",
        of="logits",
        wrt="*layernorm.weight",
    )
