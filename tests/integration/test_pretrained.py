"""Published models, against eager PyTorch. `nox -s models` runs them and writes the docs' table."""

import copy
import json
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import transformers as tr

import ortgrad
from tests.profiling import heavy_operators

pytestmark = pytest.mark.slow

RESULTS = Path(__file__).parents[2] / "docs" / "sweeps" / "models.json"
WORDS = " ".join(topics.values()).split()
TOLERANCE = 1e-4
CLASSIFIER = tr.AutoModelForSequenceClassification


def load(auto_class, name):
    """The model in training mode, with all that is random turned off."""
    config = tr.AutoConfig.from_pretrained(name)
    for key, value in config.to_dict().items():
        if isinstance(value, float) and any(word in key for word in ("drop", "mask_time_prob")):
            setattr(config, key, 0.0)
    torch.manual_seed(0)
    return auto_class.from_pretrained(name, config=config).train()


def texts(name, step):
    """A padded batch of real text, whose size and length change from step to step."""
    tokenizer = tr.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    starts = range(400 * step, 400 * step + 50 * (2 + step % 3), 50)
    rows = [" ".join(WORDS[start : start + 8 + (start // 50) % 7]) for start in starts]
    return dict(tokenizer(rows, padding=True, return_tensors="pt"))


def classification(name, step):
    batch = texts(name, step)
    return batch | {"labels": batch["input_ids"][:, 1] % 2}


def language(name, step):
    batch = texts(name, step)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def images(name, step):
    return {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.randint(1000, (2,))}


def speech(name, step):
    return {"input_values": torch.randn(2, 8000)}


def gradient(model, batch):
    model.zero_grad()
    output = model(**batch)
    (output.logits.square().mean() if output.loss is None else output.loss).backward()
    return [p.grad for p in model.parameters()]


def exact_gradient(model, batch):
    """Eager's gradient in float64 throughout. transformers' losses would go back to float32."""
    wide = {key: x.double() if x.is_floating_point() else x for key, x in batch.items()}
    with mock.patch.object(torch.Tensor, "float", torch.Tensor.double):
        return gradient(copy.deepcopy(model).double(), wide)


def distance(actual, expected):
    """The norm of the difference over the norm of the whole gradient."""
    assert [d is None for d in actual] == [d is None for d in expected]
    pairs = [(a, b) for a, b in zip(actual, expected, strict=True) if b is not None]
    squares = [
        sum(float(x.square().sum()) for x in xs)
        for xs in zip(*((a - b, b) for a, b in pairs), strict=True)
    ]
    return (squares[0] / squares[1]) ** 0.5


@pytest.mark.parametrize(
    ("name", "auto_class", "batches"),
    [
        ("distilbert/distilbert-base-uncased", CLASSIFIER, classification),
        ("distilbert/distilgpt2", tr.AutoModelForCausalLM, language),
    ],
)  # fmt: skip
def test_fine_tuning_follows_eager_for_twenty_steps(name, auto_class, batches):
    eager = load(auto_class, name)
    model = ortgrad.ORTModule(copy.deepcopy(eager), fallback="never")
    for step in range(3):
        batch = batches(name, step)
        assert distance(gradient(model, batch), exact_gradient(eager, batch)) < TOLERANCE
    curves = []
    for candidate in (model, eager):
        optimizer = torch.optim.AdamW(candidate.parameters(), lr=2e-5)
        curves.append([])
        for step in range(20):
            optimizer.zero_grad()
            loss = candidate(**batches(name, step)).loss
            loss.backward()
            optimizer.step()
            curves[-1].append(loss.item())
    assert curves[0] == pytest.approx(curves[1], rel=1e-3)
    assert len(model.report().graphs) <= 3
    assert not heavy_operators(lambda: gradient(model, batch))


def small_llama(name):
    torch.manual_seed(0)
    config = tr.LlamaConfig(
        vocab_size=50257, hidden_size=128, intermediate_size=256, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2,
    )  # fmt: skip
    return tr.LlamaForCausalLM(config)


MODELS = {
    "google-bert/bert-base-uncased": (CLASSIFIER, classification),
    "openai-community/gpt2": (tr.AutoModelForCausalLM, language),
    "google-t5/t5-small": (tr.AutoModelForSeq2SeqLM, language),
    "google/vit-base-patch16-224": (tr.AutoModelForImageClassification, images),
    "microsoft/resnet-50": (tr.AutoModelForImageClassification, images),
    "facebook/wav2vec2-base-960h": (tr.AutoModelForCTC, speech),
    "Llama, 2 layers": (None, lambda _, step: language("openai-community/gpt2", step)),
}


@pytest.mark.filterwarnings("ignore::ortgrad.FallbackWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_published_model_trains(name):
    auto_class, batches = MODELS[name]
    eager = load(auto_class, name) if auto_class else small_llama(name)
    model, batch = ortgrad.ORTModule(copy.deepcopy(eager)), batches(name, 0)
    actual, expected = gradient(model, batch), gradient(eager, batch)
    row = {"error": distance(actual, expected), "whole": not model.report().fallbacks}
    if row["error"] > TOLERANCE:
        # Eager's rounding flips ReLUs, and adds up over a large vocabulary. float64 shows how far.
        truth = exact_gradient(eager, batch)
        row["eager's own"] = distance(expected, truth)
        assert distance(actual, truth) < 2 * row["eager's own"]
    assert not heavy_operators(lambda: gradient(model, batch))
    torch.optim.SGD(model.parameters(), lr=1e-4).step()
    assert distance(gradient(model, batch), actual) > 0
    row = {key: x if isinstance(x, bool) else float(f"{x:.1g}") for key, x in row.items()}
    known = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.write_text(json.dumps(known | {name: row}, indent=1, sort_keys=True) + "\n")
