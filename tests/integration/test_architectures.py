"""Tiny models from transformers and PEFT, set up as people tune them, stay in ONNX Runtime."""

import pytest
import torch

from tests.eager_check import assert_same_step, heavy_operators, pair

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Dynamo detected")
slow = pytest.mark.slow
SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
ATTENTION = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}


def language_model(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def at_three_shapes(model, batch=lambda tokens: {}):
    wrapped, eager = pair(model)
    for shape in [(2, 9), (3, 13), (4, 21)]:
        tokens = torch.randint(1, 60, shape)
        kwargs = {"input_ids": tokens, "labels": tokens, **batch(tokens)}
        assert_same_step(wrapped, eager, [], kwargs)
    assert not heavy_operators(wrapped, **kwargs)
    assert wrapped.report().runtime_share == 1
    return len(wrapped.report().graphs)


@pytest.mark.parametrize(
    ("kind", "reentrant"),
    [
        ("llama", False),
        *(pytest.param(kind, False, marks=slow) for kind in ("qwen2", "qwen3", "gemma", "gemma2")),
        *(pytest.param(kind, True, marks=slow) for kind in ("llama", "gemma3_text")),
    ],
)
def test_gradient_checkpointing_with_hidden_states(kind, reentrant):
    model = language_model(kind, **ATTENTION, head_dim=8)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert at_three_shapes(model, lambda _: {"output_hidden_states": True}) == 2


@slow
def test_attention_maps_from_inside_a_checkpoint():
    model = language_model("llama", **ATTENTION, attn_implementation="eager")
    model.gradient_checkpointing_enable()
    at_three_shapes(model, lambda _: {"output_attentions": True})


@slow
def test_dora_with_checkpoints():
    peft = pytest.importorskip("peft")
    model = language_model("llama", **ATTENTION)
    model.gradient_checkpointing_enable()
    targets = ["q_proj", "down_proj"]
    settings = peft.LoraConfig(use_dora=True, target_modules=targets, init_lora_weights=False)
    at_three_shapes(peft.get_peft_model(model, settings))


@slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mamba", {"state_size": 4}),
        ("falcon_mamba", {"state_size": 4}),
        (
            "mamba2",
            {"state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
        ),
        ("jamba", {**ATTENTION, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}),
    ],
)
def test_state_space_models_are_compiled_once_for_all_lengths(kind, settings):
    assert at_three_shapes(language_model(kind, **settings)) == 2


@slow
def test_images_placed_among_tokens_by_a_mask():
    widths = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**SIZES, **ATTENTION),
        vision_config=transformers.CLIPVisionConfig(
            **widths, num_hidden_layers=2, image_size=8, patch_size=4
        ),
        image_token_id=63,
    )

    def with_images(tokens):
        tokens[:, 1:5] = 63
        return {"pixel_values": torch.randn(len(tokens), 3, 8, 8)}

    at_three_shapes(transformers.LlavaForConditionalGeneration(config).train(), with_images)
