"""Files of published models, against PyTorch. `nox -s files` runs these."""

import onnx
import pytest
import torch
import transformers as tr
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from sklearn.datasets import load_sample_images

import ortgrad
from tests.export.hosts import Training, eager_step, host

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Gradients run wherever the model does.",
    "A short one.",
    "Rain is due by the evening, they say.",
]
TOLERANCE = 1e-4


def error(actual, expected):
    return float((torch.as_tensor(actual) - expected).norm() / expected.norm())


@pytest.fixture
def minilm():
    """The ONNX file, the PyTorch model, a padded batch, and each initializer as a parameter."""
    torch.manual_seed(0)
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = tr.AutoModel.from_pretrained(MINILM, add_pooling_layer=False).eval()
    model.embeddings.word_embeddings.padding_idx = None  # The file's Gather has no such row.
    batch = tr.AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="pt")
    # The exporter has renamed and transposed the matrices, so they are matched by their values.
    views = {}
    for initializer in onnx.load(path).graph.initializer:
        data = torch.tensor(numpy_helper.to_array(initializer))
        for p in model.parameters():
            for view in (torch.clone, torch.t):
                if p.numel() == data.numel() and p.dtype == data.dtype and view(p).equal(data):
                    views[initializer.name] = p, view
    assert {p for p, _ in views.values()} == set(model.parameters())
    return path, model, dict(batch), views


def test_minilm_has_pytorchs_gradients(minilm, tmp_path):
    path, model, batch, views = minilm
    onnx.save(ortgrad.differentiate(onnx.load(path), wrt=list(views)), tmp_path / "g.onnx")
    y = model(**batch).last_hidden_state
    y.backward(cotangent := torch.randn_like(y))
    found = host(tmp_path / "g.onnx")(batch | {"last_hidden_state.grad": cotangent})
    pairs = {
        name: (torch.tensor(found[f"{name}.grad"]), view(p.grad))
        for name, (p, view) in views.items()
    }
    whole = error(
        *(torch.cat([x.flatten() for x in side]) for side in zip(*pairs.values(), strict=True))
    )
    # A key's bias shifts every score of a row alike, so its gradient is only rounding.
    worst = max(error(*pair) for name, pair in pairs.items() if not name.endswith("key.bias"))
    print(f"{len(pairs)} gradients: {whole:.1e} of their norm in all, and {worst:.1e} at worst")
    assert max(whole, worst) < TOLERANCE


def test_minilm_is_fine_tuned_as_in_pytorch(minilm, tmp_path):
    path, model, batch, views = minilm
    settings = {"name": "adamw", "lr": 1e-4}
    ortgrad.export_training(path, None, tmp_path, optimizer=settings, loss="mse", max_grad_norm=1)
    files, optimizer = Training(tmp_path), torch.optim.AdamW(model.parameters(), lr=1e-4)
    assert {name for name in files.state if not name.startswith("optimizer.")} == set(views)
    target = model(**batch).last_hidden_state.detach().roll(1, 0)

    def loss():
        return torch.nn.functional.mse_loss(model(**batch).last_hidden_state, target)

    steps = [
        (files.step(**batch, target=target), eager_step(loss, optimizer, max_grad_norm=1))
        for _ in range(10)
    ]
    worst = max(error(*pair) for pair in steps)
    onnx.save(ortgrad.load_state(onnx.load(path), files.state), tmp_path / "tuned.onnx")
    tuned = host(tmp_path / "tuned.onnx")(batch)["last_hidden_state"]
    after = error(tuned, model(**batch).last_hidden_state.detach())
    print(f"Loss {steps[0][0]:.4f} to {steps[-1][0]:.4f}, within {worst:.1e}. Outputs: {after:.1e}")
    assert steps[-1][0] < steps[0][0] / 2
    assert max(worst, after) < TOLERANCE


def test_grad_cam_of_resnet_50(tmp_path):
    layer = "resnet.encoder.stages.3"
    model = tr.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    photos = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    photos = (photos.permute(0, 3, 1, 2)[:, :, 100:356, 150:470] / 255 - 0.45) / 0.225
    ortgrad.export_gradients(
        model,
        torch.zeros(1, 3, 224, 224),
        tmp_path / "cam.onnx",
        wrt=layer,
        dynamic_axes={"pixel_values": {0: "batch", 2: "height", 3: "width"}},
    )
    kept = []
    model.get_submodule(layer).register_forward_hook(lambda *call: kept.append(call[-1]))
    logits = model(photos).logits
    classes = torch.nn.functional.one_hot(logits.argmax(1), 1000).float()
    (gradient,) = torch.autograd.grad(logits, kept, classes)
    found = host(tmp_path / "cam.onnx")({"pixel_values": photos, "logits.grad": classes})

    def cam(activation, gradient):
        return (gradient.mean((2, 3), keepdim=True) * activation).sum(1).relu()

    actual = cam(*(torch.tensor(found[name]) for name in (layer, f"{layer}.grad")))
    distance = error(actual, cam(kept[0].detach(), gradient))
    print(f"Grad-CAM: {distance:.1e}")
    assert distance < TOLERANCE
