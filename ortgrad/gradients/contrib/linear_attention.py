"""Bodies for a gated delta network's layers: causal convolution, gates and linear attention."""

from __future__ import annotations

from onnx_ir import Value

from ortgrad.gradients.contrib.attention import scaled
from ortgrad.gradients.contrib.bodies import fused, of_rank, refuse
from ortgrad.graph.builder import Builder
from ortgrad.graph.loops import scan
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import INT64_MAX, dtype
from ortgrad.ops.activations import silu
from ortgrad.ops.norms import widen


@fused("CausalConvWithState", wide=True)
def causal_conv_with_state(
    op: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
) -> tuple[Value, Value]:
    refuse(channels_last=channels_last, state_window=state_window, ndim=ndim != 1)
    (batch, channels, length), kernel = op.sizes(of_rank(x, 3)), op.size(of_rank(weight, 3), 2)
    groups = op.size(weight, 0)
    refuse(**{"weight of unknown shape": not isinstance(groups, int)})
    state_sizes = [batch, channels, (kernel - 1) * dilation]
    padded = op.Concat(past_state or op.full(state_sizes, 0, dtype(x)), x, axis=2)
    y = op.like(op.Conv(padded, weight, bias, group=groups, dilations=[dilation]), x)
    state = op.reshape(op.Slice(padded, [length], [INT64_MAX], [2]), state_sizes)
    return y if activation == "none" else silu(op, y), state


@fused("LinearAttentionGate")
def linear_attention_gate(
    op: Builder, a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None
) -> tuple[Value, ...]:
    decay = op.like(op.Softplus(widen(op, a) + dt_bias) * decay_scale, a)
    return op.cast_like(decay, a), *([op.Sigmoid(b)] if b else [])


@fused("LinearAttention", wide=True)
def linear_attention(
    op: Builder,
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 0,  # Only a hint.
    state_window: int = 0,
) -> tuple[Value, Value]:
    """Each head's state is a matrix from keys to values, which every token updates."""
    refuse(state_window=state_window)
    batch, length, hidden = op.sizes(of_rank(query, 3))
    width, heads = hidden // q_num_heads, kv_num_heads

    def by_step(x: Value, count: Size) -> Value:
        """Rearrange `x` as [length, batch, heads, 1, features]."""
        split = op.reshape(x, [batch, length, count, 1, op.size(of_rank(x, 3), 2) // count])
        return op.Transpose(split, perm=[1, 0, 2, 3, 4])

    def repeated(x: Value, count: Size, rows: int = 1) -> Value:
        """Repeat `count` heads so that there is one for each head of the state."""
        split = op.reshape(x, [length, batch, count, 1, rows * width])
        wide = op.Expand(split, [length, batch, count, heads // count, rows * width])
        return op.reshape(wide, [length, batch, heads, rows, width])

    queries_per_head = max(q_num_heads // heads, 1)
    q = repeated(
        scaled(op, by_step(query, q_num_heads), scale),
        q_num_heads // queries_per_head,
        queries_per_head,
    )
    keys = op.size(of_rank(key, 3), 2) // width
    series = {"q": q, "k": repeated(by_step(key, keys), keys), "v": by_step(value, heads)}
    if decay is not None and "gated" in update_rule:
        series["decay"] = op.Exp(op.Transpose(by_step(decay, heads), perm=[0, 1, 2, 4, 3]))
    if beta is not None and "delta" in update_rule:
        series["beta"] = by_step(op.Expand(beta, [batch, length, heads]), heads)
    sizes = [batch, heads, width, op.size(series["v"], 4)]
    first = op.reshape(past_state, sizes) if past_state else op.full(sizes, 0, dtype(query))

    def step(op: Builder, state: Value, *items: Value) -> list[Value]:
        now = dict(zip(series, items, strict=True))
        new = op.like(state * now["decay"], state) if "decay" in now else state
        v = now["v"]
        if "beta" in now:
            v = op.like((v - op.MatMul(now["k"], new)) * now["beta"], v)
        new = op.like(new + op.Transpose(now["k"], perm=[0, 1, 3, 2]) * v, state)
        return [new, op.MatMul(now["q"], new)]

    last, ys = scan(op, [first], list(series.values()), step)
    y = op.Transpose(ys, perm=[1, 0, 2, 3, 4])
    y = op.reshape(y, [batch, length, heads * queries_per_head * sizes[3]])
    return y, op.like(last, first)
