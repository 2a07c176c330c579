"""Workloads beyond plain layers: checkpoints, a scan over time, other methods, and masks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import TextLoss, Workload


def _language_model(kind: str, batch: int, length: int, **settings: Any) -> Workload:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, vocab_size=8192, use_cache=False, **settings)
    tokens = torch.randint(1, config.vocab_size, (batch, length))
    model = TextLoss(AutoModelForCausalLM.from_config(config).train())
    return model, (tokens, torch.ones_like(tokens), tokens)


def _checkpointed(kind: str) -> Workload:
    """Four layers of width 512, each under a checkpoint, on 4 texts of 256 tokens."""
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
    model, batch = _language_model(kind, 4, 256, **sizes, **heads)
    model.get_submodule("model").gradient_checkpointing_enable()
    return model, batch


def llama_checkpointed() -> Workload:
    return _checkpointed("llama")


def qwen_checkpointed() -> Workload:
    return _checkpointed("qwen3")


def gemma_checkpointed() -> Workload:
    return _checkpointed("gemma3_text")


def mamba() -> Workload:
    """Two layers of width 384 with 16 states, on 2 texts of 128 tokens."""
    return _language_model("mamba", 2, 128, hidden_size=384, num_hidden_layers=2)


class VAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        down, up = [], []
        for narrow, wide in [(3, 32), (32, 64), (64, 128)]:
            down += [nn.Conv2d(narrow, wide, 4, 2, 1), nn.GroupNorm(8, wide), nn.SiLU()]
            up[:0] = [nn.SiLU(), nn.ConvTranspose2d(wide, narrow, 4, 2, 1)]
        self.encoder = nn.Sequential(*down, nn.Flatten(), nn.Linear(128 * 8 * 8, 256))
        self.decoder = nn.Sequential(nn.Linear(128, 128 * 8 * 8), nn.Unflatten(1, (128, 8, 8)), *up)

    def encode(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.encoder(images).chunk(2, 1)

    def decode(self, code: Tensor) -> Tensor:
        return self.decoder(code)

    def forward(self, images: Tensor, noise: Tensor) -> Tensor:
        return evidence_bound(self, images, noise)


def evidence_bound(model: VAE, images: Tensor, noise: Tensor) -> Tensor:
    mean, log_variance = model.encode(images)
    drawn = model.decode(mean + noise * (log_variance / 2).exp())
    divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
    return F.mse_loss(drawn, images) + divergence


def vae() -> Workload:
    """A convolutional VAE on 32 images of 64 by 64."""
    return VAE(), (torch.randn(32, 3, 64, 64), torch.randn(32, 128))


class GCN(nn.Module):
    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(nn.Linear, widths, widths[1:]))

    def forward(self, x: Tensor, edges: Tensor, labels: Tensor, known: Tensor) -> Tensor:
        loops = torch.arange(len(x), device=x.device).repeat(2, 1)
        source, target = torch.cat([edges[:, edges[0] != edges[1]], loops], 1)
        scale = x.new_zeros(len(x)).scatter_add(0, target, x.new_ones(target.shape)).rsqrt()
        weights = (scale[source] * scale[target])[:, None]
        for number, layer in enumerate(self.layers):
            x = layer(x.relu() if number else x)
            x = torch.zeros_like(x).index_add(0, target, x.index_select(0, source) * weights)
        return F.cross_entropy(x[known], labels[known])


def gcn() -> Workload:
    """Three graph convolutions on 20,000 nodes and 100,000 edges, with a tenth labelled."""
    nodes = 20_000
    edges, labels = torch.randint(nodes, (2, 100_000)), torch.randint(16, (nodes,))
    return GCN(256, 128, 128, 16), (torch.randn(nodes, 256), edges, labels, torch.rand(nodes) < 0.1)


ARCHITECTURES: dict[str, Callable[[], Workload]] = {
    build.__name__: build
    for build in (llama_checkpointed, qwen_checkpointed, gemma_checkpointed, mamba, vae, gcn)
}
