"""Mixtures of experts, and the operators that they are made of."""

import pytest
import torch
from torch.nn import functional

import ortgrad
from tests.capture.cases import check_cases
from tests.eager_check import Lambda, assert_same_step, check, compare, pair, rand

GROUPED = {
    "rows": lambda x, w, y, ends: functional.grouped_mm(x, w, offs=ends),
    "transposed weights": lambda x, w, y, ends: functional.grouped_mm(y, w.mT, offs=ends),
    "columns": lambda x, w, y, ends: functional.grouped_mm(w, y.T, offs=ends),
    "depth": lambda x, w, y, ends: functional.grouped_mm(x.T, y, offs=ends),
    "batch": lambda x, w, y, ends: functional.grouped_mm(w.mT, w),
}


def grouped(ends, left=8, right=24, dtype=torch.float32):
    shapes = (ends[-1], left), (len(ends), left, right), (ends[-1], right)
    return [*(rand(*shape, dtype=dtype) for shape in shapes), torch.tensor(ends, dtype=torch.int32)]


def test_first_and_second_derivatives():
    check_cases(GROUPED, grouped([0, 5, 5, 16]), order=2)


@pytest.mark.slow
def test_symbolic_sizes():
    check_cases(GROUPED, grouped([3, 5, 16]), grouped([9, 9, 20, 31, 72], 12, 20), symbolic=True)


@pytest.mark.parametrize("kernels", ["generated", "standard"])
def test_half_precision(kernels):
    model = Lambda(GROUPED["transposed weights"])
    wrapped = ortgrad.ORTModule(model, fallback="never", kernels=kernels)
    assert_same_step(wrapped, model, grouped([0, 7, 16], dtype=torch.bfloat16))


@pytest.mark.slow
def test_offsets_from_bincount():
    def experts(x, w, chosen):
        return functional.grouped_mm(x, w, offs=chosen.bincount(minlength=3).cumsum(0).int())

    wrapped, eager = pair(experts)
    for count in (8, 12):
        compare(wrapped, eager, rand(count, 8), rand(3, 8, 8), torch.randint(3, (count,)))
    with pytest.raises(RuntimeError, match="sizes have to match"):
        wrapped(rand(12, 8), rand(3, 8, 8), torch.arange(12))


def test_eager_errors_stay():
    x, w, _, ends = grouped([4, 8], left=7)
    with pytest.raises(RuntimeError, match="16 bytes"):
        ortgrad.ORTModule(Lambda(GROUPED["rows"]))(x, w, None, ends)
    for classes in ([0, 3], [-1, 0]):
        with pytest.raises(RuntimeError, match="Class values"):
            ortgrad.ORTModule(Lambda(lambda x: functional.one_hot(x, 3)))(torch.tensor(classes))


def test_offsets_that_fall_are_left_to_pytorch():
    x, w, y, _ = grouped([1, 2, 8])
    with pytest.warns(ortgrad.FallbackWarning):
        check(GROUPED["rows"], x, w, y, torch.tensor([5, 2, 8], dtype=torch.int32), fallback="warn")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_counts(dtype):
    cases = {
        "edges": lambda x: torch.histc(x, 30, -1.5, 1.5),
        "experts": lambda x: torch.histc(x.mul(10).round(), 7, 0, 6),
        "own range": lambda x: torch.histc(x, 13),
        "one value": lambda x: torch.histc(x * 0 + 3, 4),
        "not finite": lambda x: torch.histc(x.log(), 5, -2, 2),
        "one_hot": lambda x: functional.one_hot(x.argmax(1), x.shape[1] + 1),
    }
    calls = ([torch.randint(-20, 21, shape).to(dtype) / 10] for shape in ((30, 9), (4, 50)))
    check_cases(cases, *calls, symbolic=True)


SMALL = {"moe_intermediate_size": 16}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {**SMALL, "num_experts": 6, "shared_expert_intermediate_size": 16},
    "qwen3_moe": {**SMALL, "num_experts": 16, "head_dim": 8},
    "olmoe": {"num_experts": 16},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 8},
    "granitemoe": {"num_local_experts": 4},
    "deepseek_v3": {
        **SMALL, "num_key_value_heads": 4, "n_routed_experts": 8, "n_group": 2, "topk_group": 1,
        "num_experts_per_tok": 2, "first_k_dense_replace": 0, "kv_lora_rank": 8, "q_lora_rank": 8,
        "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8,
    },
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_language_models(kind):
    transformers = pytest.importorskip("transformers")
    settings = {
        "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1,
        "num_attention_heads": 4, "num_key_value_heads": 2, "output_router_logits": True,
        "use_cache": False, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    }  # fmt: skip
    config = transformers.AutoConfig.for_model(kind, **settings | MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    wrapped, eager = pair(model)
    for shape in ((2, 9), (3, 5), (4, 12)):
        tokens, mask = torch.randint(64, shape), torch.ones(shape, dtype=torch.int64)
        mask[0, -2:] = 0
        compare(wrapped, eager, input_ids=tokens, labels=tokens, attention_mask=mask)
