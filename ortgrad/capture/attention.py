"""Leaving attention on a GPU to PyTorch, whose kernels never hold the whole matrix of scores."""

from __future__ import annotations

import torch
from torch import fx

from ortgrad.capture.nodes import STAYS, example, name_of, source_of, tensors_of
from ortgrad.errors import UnsupportedError

# Up to this many keys, float32 scores take about as much memory as a block's other activations.
_FEW_KEYS = 256
_REASON = "on a GPU, PyTorch's fused kernel takes less memory than ONNX Runtime's operators"


def keep_fused_attention(module: fx.GraphModule) -> list[UnsupportedError]:
    """Mark the attention that is better left to PyTorch, and say why for each."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes if _is_better_fused(node)]
    for node in nodes:
        node.meta[STAYS] = True
    return [UnsupportedError(_REASON, source_of(node)) for node in nodes]


def _is_better_fused(node: fx.Node) -> bool:
    name = name_of(node)
    if name not in ("scaled_dot_product_attention", "multi_head_attention_forward"):
        return False
    y, *weights = tensors_of(node)
    if y.device.type != "cuda" or y.dtype == torch.float64 or weights:  # PyTorch fuses no such.
        return False
    key = example(node.kwargs.get("key") or node.args[1])  # type: ignore[arg-type]
    keys = key.shape[-2 if name.startswith("scaled") else 0]
    return y.dtype != torch.float32 or not isinstance(keys, int) or keys > _FEW_KEYS
