"""The body of MoE. Every expert runs on every token, with a weight of 0 where not chosen."""

from __future__ import annotations

from onnx_ir import Value

from ortgrad.gradients.contrib.bodies import fused, of_rank, refuse
from ortgrad.gradients.contrib.gates import halves, swiglu
from ortgrad.gradients.matmul import as_rows, transposed
from ortgrad.graph.builder import Builder
from ortgrad.ops.activations import silu


@fused("MoE", wide=True)
def mixture_of_experts(
    op: Builder,
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_bias: Value | None = None,
    *,
    k: int = 1,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
    use_sparse_mixer: int = 0,
) -> Value:
    refuse(use_sparse_mixer=use_sparse_mixer, fc3_experts_weights=fc3_weights)
    hidden = _layer(op, as_rows(op, x), fc1_weights, fc1_bias)
    if activation_type == "swiglu":
        refuse(**{f"swiglu_fusion={swiglu_fusion}": swiglu_fusion != 1})
        *leading, width = op.sizes(hidden)
        gate, up = halves(op, op.reshape(hidden, [*leading, width // 2, 2]))
        gated = swiglu(op, gate, up, activation_alpha, activation_beta, swiglu_limit)
        hidden = op.reshape(gated, [*leading, width // 2])
    elif activation_type == "gelu":
        hidden = op.Gelu(hidden, approximate="tanh")
    elif activation_type in ("relu", "silu"):
        hidden = op.Relu(hidden) if activation_type == "relu" else silu(op, hidden)
    else:
        refuse(**{f"activation_type {activation_type!r}": activation_type != "identity"})
    probabilities = op.Softmax(of_rank(router_probs, 2), axis=1)
    routing, chosen = op.TopK(probabilities, [k], axis=1, _outputs=2)
    if normalize_routing_weights:
        routing = routing / op.ReduceSum(routing, [1])
    routing = op.ScatterElements(op.zeros_like(probabilities), chosen, routing, axis=1)
    results = _layer(op, hidden, fc2_weights, fc2_bias)
    weighted = op.like(results * op.Unsqueeze(transposed(op, routing), [2]), results)
    return op.reshape_like(op.ReduceSum(weighted, [0], keepdims=0), x)


def _layer(op: Builder, x: Value, weights: Value, bias: Value | None) -> Value:
    """Apply one linear layer of every expert. The result is [experts, tokens, features]."""
    y = op.MatMul(x, transposed(op, of_rank(weights, 3)))
    return y if bias is None else op.like(y + op.Unsqueeze(bias, [1]), y)
