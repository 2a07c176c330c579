"""Language models that are mixtures of experts, with random weights. They need `transformers`."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.workloads import TextLoss, Workload


def _mixture(kind: str, **experts: Any) -> Workload:
    """Two blocks of width 512 on 4 by 256 tokens, with the router's auxiliary loss."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        kind, vocab_size=4096, hidden_size=512, num_hidden_layers=2, num_attention_heads=8,
        num_key_value_heads=2, output_router_logits=True, use_cache=False, **experts,
    )  # fmt: skip
    tokens = torch.randint(config.vocab_size, (4, 256))
    model = AutoModelForCausalLM.from_config(config).train()
    return TextLoss(model), (tokens, torch.ones_like(tokens), tokens)


def mixtral() -> Workload:
    """Each token goes to 2 of 8 wide experts."""
    return _mixture("mixtral", intermediate_size=1792)


def qwen3_moe() -> Workload:
    """Each token goes to 8 of 64 narrow experts."""
    return _mixture("qwen3_moe", moe_intermediate_size=192, num_experts=64)


MIXTURES: dict[str, Callable[[], Workload]] = {
    build.__name__: build for build in (mixtral, qwen3_moe)
}
