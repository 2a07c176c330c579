"""ONNX Runtime's attention operators, against their own kernels and finite differences."""

import numpy as np
import pytest
from onnx import helper

import ortgrad
from tests.gradients.fused import check_fused, int32, kernel_cases, lone_node, same_as
from tests.onnx_check import check_model, ints, normal

BATCH, ROWS, HEADS, GROUPS, WIDTH = 2, 3, 4, 2, 16
HIDDEN = HEADS * WIDTH


def small(*shape, seed=0):
    return normal(*shape, seed=seed) * np.float32(0.4)


def angles(pairs):
    turns = normal(16, pairs)
    return {"cos_cache": np.cos(turns), "sin_cache": np.sin(turns)}


def grouped(lengths, rows=ROWS, past=None, fresh=None, packed=False, total=None, **more):
    """GroupQueryAttention's inputs by name, and its attributes."""
    batch, fresh = len(lengths), rows if fresh is None else fresh
    found = {"query": small(batch, rows, HIDDEN + packed * 2 * GROUPS * WIDTH)}
    for seed, name in enumerate(("key", "value"), 1):
        if not packed:
            found[name] = small(batch, fresh, GROUPS * WIDTH, seed=seed)
        if past is not None:
            found[f"past_{name}"] = small(batch, GROUPS, past, WIDTH, seed=seed)
    found["seqlens_k"] = int32(lengths) - 1
    found["total_sequence_length"] = int32(total or max(lengths))
    return found | {"outputs": 3, "num_heads": HEADS, "kv_num_heads": GROUPS} | more


ROTARY = {"do_rotary": 1, **angles(WIDTH // 2)}
PARTLY_ROTARY = {"do_rotary": 1, "rotary_interleaved": 1, **angles(WIDTH // 2)}
SLIDING = {"local_window_size": 3, "sliding_window_cache": 1}
GROUPED = {
    "padded prompt": grouped([3, 2], past=0, packed=True, **ROTARY),
    "next token": grouped([6, 4], rows=1, past=5, **ROTARY),
    "no cache": grouped([3, 3]),
    "prompt in a long buffer": grouped([3, 1], past=7, **PARTLY_ROTARY),
    "token in a long buffer": grouped([2, 5], rows=1, past=7, scale=0.7),
    "second prompt": grouped([7], past=4, **ROTARY),
    "window": grouped([5, 5], rows=5, local_window_size=2),
    "window and padding": grouped([5, 3], rows=5, local_window_size=2, softcap=3.0),
    "window and past": grouped([7], past=4, local_window_size=3, packed=True),
    "softcap": grouped([3, 2], softcap=0.5),
    "smooth": grouped([3, 2], smooth_softmax=1),
    "sinks": grouped([5], past=2, head_sink=normal(HEADS)),
    "both ways": grouped([3, 2], causal=0),
    "bias": grouped([5], past=2, attention_bias=normal(1, HEADS, ROWS, 5), softcap=2.0),
    "shared bias": grouped([3, 2], attention_bias=normal(1, 1, ROWS, ROWS)),
    "positions of a prompt": grouped([3, 3], position_ids=ints([2, 5, 1], [0, 1, 7]), **ROTARY),
    "positions": grouped([6], past=3, position_ids=ints([2, 5, 1]), **ROTARY),
    "scores": grouped([3, 2], outputs=4, qk_output=1, softcap=2.0),
    "weights": grouped([5], past=2, outputs=4, qk_output=2),
    "shared cache": grouped([3, 3], past=3, fresh=0, **ROTARY),
    "shared cache, next token": grouped([5, 4], rows=1, past=5, fresh=0, **ROTARY),
    "chunks": grouped([5, 3], past=8, total=8, query_seqlens=int32([3, 3]), **ROTARY),
    "sliding cache": grouped([9], past=3, **SLIDING, **ROTARY),
    "sliding cache, next token": grouped([9, 3], rows=1, past=3, **SLIDING),
}


@kernel_cases(GROUPED, quick=2)
def test_group_query_attention(case, form):
    check_fused("GroupQueryAttention", case, form)


@pytest.mark.parametrize(
    ("case", "valid"),
    [
        (grouped([5, 3], past=8, total=8, query_seqlens=int32([2, 1]), **ROTARY), [2, 1]),
        (grouped([12], past=5, **SLIDING), [3]),
        (grouped([7, 4], rows=1, past=5, **SLIDING), [1, 1]),
    ],
)
@pytest.mark.slow
def test_group_query_attention_whose_padding_is_unspecified(case, valid):
    mask = np.arange(case["query"].shape[1])[:, None] < np.reshape(valid, [-1, 1, 1])
    check_fused("GroupQueryAttention", case, "symbolic", where=mask)


def test_group_query_attention_normalises_queries_and_keys():
    """The CPU's kernel has no norms, so the reference applies them in separate nodes."""
    case = grouped([3, 2], **ROTARY)
    weights = {"q_norm_weight": normal(WIDTH), "k_norm_weight": normal(WIDTH, seed=1)}
    apart, feeds = lone_node("GroupQueryAttention", case)
    nodes = []
    for position, (name, weight) in enumerate(zip(("query", "key"), weights, strict=True)):
        nodes += [
            helper.make_node("Constant", [], [f"{name}0"], value_ints=[0, 0, -1, WIDTH]),
            helper.make_node("Constant", [], [f"{name}1"], value_ints=[0, 0, -1]),
            helper.make_node("Reshape", [name, f"{name}0"], [f"{name}2"]),
            helper.make_node(
                "SimplifiedLayerNormalization", [f"{name}2", weight], [f"{name}3"], epsilon=0.1
            ),
            helper.make_node("Reshape", [f"{name}3", f"{name}1"], [f"{name}4"]),
        ]
        apart.graph.node[0].input[position] = f"{name}4"
        apart.graph.input.append(helper.make_tensor_value_info(weight, 1, [WIDTH]))
    apart.graph.node.extend(nodes)
    together = case | weights | {"qk_norm_epsilon": 0.1}
    same_as(lone_node("GroupQueryAttention", together)[0], apart, feeds | weights)


def test_lengths_past_the_cache_fail_the_run():
    model, feeds = lone_node("GroupQueryAttention", grouped([6, 4], rows=1, past=2))
    with pytest.raises(Exception, match="lengths that fit the cache"):
        same_as(model, None, feeds)


def projected(hidden=(HIDDEN,) * 3, **more):
    found = {"input": normal(BATCH, ROWS, 5), "weights": small(5, sum(hidden))}
    return found | {"bias": small(sum(hidden)), "num_heads": HEADS} | more


def stacked_past(length):
    return {"past": small(2, BATCH, HEADS, length, WIDTH), "outputs": 2}


PADDING = int32([[1, 1, 1], [1, 0, 1]])
ATTENTION = {
    "lengths": projected(mask_index=int32([3, 1])),
    "plain": projected(),
    "ignored mask": projected(mask_index=int32([[0], [1]]), mask_filter_value=-3e38),
    "ends and starts": projected(mask_index=int32([3, 2, 1, 0])),
    "raw mask": projected(mask_index=PADDING, mask_filter_value=-3.4028234663852886e38),
    "mild mask": projected(mask_index=PADDING, mask_filter_value=-1.0, unidirectional=1),
    "mask for each query": projected(mask_index=int32([np.tri(3), np.tri(3).T])),
    "past": projected(**stacked_past(2), unidirectional=1, mask_index=int32([5, 4])),
    "present": projected(outputs=2, scale=0.3),
    "widths": projected((8, 8, 12), qkv_hidden_sizes=[8, 8, 12]),
    "bias": projected(attention_bias=normal(1, HEADS, ROWS, ROWS), mask_index=PADDING),
}


@kernel_cases(ATTENTION, quick=1)
def test_attention(case, form):
    check_fused("Attention", case, form)


def apart(keys=ROWS, width=HIDDEN, past=None, **more):
    found = {"query": small(BATCH, ROWS, HIDDEN), "key": small(BATCH, keys, HIDDEN, seed=1)}
    found["value"] = small(BATCH, keys, width, seed=2)
    if past is not None:
        found["outputs"] = 3
        for seed, name in enumerate(("past_key", "past_value")):
            found[name] = small(BATCH, HEADS, past, WIDTH, seed=seed)
    return found | {"num_heads": HEADS} | more


CACHED = {"key": small(BATCH, HEADS, 5, WIDTH), "value": small(BATCH, HEADS, 5, WIDTH, seed=1)}
MULTI_HEAD = {
    "past": apart(past=2, bias=small(3 * HIDDEN), unidirectional=1),
    "plain": apart(),
    "cross": apart(5, 8, bias=small(2 * HIDDEN + 8), key_padding_mask=int32([5, 2])),
    "causal": apart(unidirectional=1, key_padding_mask=PADDING, scale=0.6),
    "causal cross": apart(5, unidirectional=1),
    "cached cross": apart(**CACHED, bias=small(3 * HIDDEN)),
    "offsets": apart(key_padding_mask=int32([3, 2, 0, 3, 6, 0, 3, 6])),
    "mask for each query": apart(key_padding_mask=int32([np.tri(3), np.tri(3).T])),
    "bias": apart(past=1, attention_bias=normal(BATCH, 1, ROWS, 4)),
}


@kernel_cases(MULTI_HEAD, quick=1)
def test_multi_head_attention(case, form):
    check_fused("MultiHeadAttention", case, form)


@pytest.mark.slow
def test_multi_head_attention_gives_its_scores():
    case = apart(past=1, outputs=4, attention_bias=normal(BATCH, 1, ROWS, 4))
    check_model(*lone_node("MultiHeadAttention", case))


@pytest.mark.parametrize("names", [("query", "key", "value"), ("key", "value")])
def test_multi_head_attention_on_packed_inputs(names):
    """The CPU's kernel takes no packed inputs, so the reference has separate ones."""
    case = apart(bias=small(3 * HIDDEN))
    packed = np.stack([case[name].reshape(BATCH, ROWS, HEADS, WIDTH) for name in names], 3)
    together = {k: v for k, v in case.items() if k not in names} | {names[0]: packed}
    found = same_as(*lone_node("MultiHeadAttention", together)[:1], None, _arrays(together))
    expected = same_as(*lone_node("MultiHeadAttention", case)[:1], None, _arrays(case))
    np.testing.assert_allclose(found["y0"], expected["y0"], atol=1e-6)
    for i, name in enumerate(names):
        part = found[f"{names[0]}.grad"][:, :, :, i].reshape(BATCH, ROWS, HIDDEN)
        np.testing.assert_allclose(part, expected[f"{name}.grad"], atol=1e-6)


def _arrays(case):
    return {name: x for name, x in case.items() if isinstance(x, np.ndarray)}


def turned(x, positions, pairs=WIDTH // 2, **more):
    return {"input": x, "position_ids": positions, **angles(pairs), **more}


FLAT, SPLIT = normal(BATCH, ROWS, HIDDEN), normal(BATCH, HEADS, ROWS, WIDTH)
POSITIONS = ints([0, 4, 2], [7, 1, 1])
PART = {"pairs": 3, "rotary_embedding_dim": 6, "num_heads": HEADS}
ROTATIONS = {
    "part": turned(FLAT, POSITIONS, **PART, interleaved=1),
    "whole": turned(FLAT, POSITIONS, scale=2.0),
    "offset": turned(FLAT, ints(3), interleaved=1),
    "heads": turned(SPLIT, POSITIONS),
    "part of heads": turned(SPLIT, ints(2), **PART),
}


@kernel_cases(ROTATIONS, quick=1)
def test_rotary_embedding(case, form):
    check_fused("RotaryEmbedding", case, form)


def test_rotary_caches_whose_width_is_symbolic_are_checked_at_run_time():
    case = turned(FLAT, POSITIONS, rotary_embedding_dim=6, num_heads=HEADS)
    with pytest.raises(Exception, match="half as many columns"):
        check_fused("RotaryEmbedding", case, "symbolic")


STREAMS = np.stack([POSITIONS, POSITIONS + 1, POSITIONS * 2])
MULTIMODAL = {
    "sections": turned(FLAT, STREAMS, mrope_section=[4, 1, 3], num_heads=HEADS, scale=2.0),
    "interleaved": turned(SPLIT, STREAMS, mrope_section=[4, 2, 2], mrope_layout=1, interleaved=1),
    "part": turned(FLAT, STREAMS, **PART, mrope_section=[1, 1, 1], mrope_layout=1, scale=0.5),
}


@kernel_cases(MULTIMODAL)
def test_multimodal_rotary_embedding(case, form):
    check_fused("MRotaryEmbedding", case, form)


@pytest.mark.parametrize(
    ("op_type", "case", "named"),
    [
        ("GroupQueryAttention", grouped([3], k_quant_type="PER_TENSOR"), "k_quant_type"),
        ("GroupQueryAttention", grouped([3], of_a_later_release=1), "of_a_later_release"),
        ("GroupQueryAttention", grouped([3], local_window_size=0), "local_window_size=0"),
        ("GroupQueryAttention", grouped([3], q_norm_weight=normal(WIDTH)), "k_norm_weight"),
        ("Attention", projected(do_rotary=1), "do_rotary"),
        ("Attention", projected(past_present_share_buffer=1), "past_present_share_buffer"),
        ("Attention", projected(mask_index=int32(np.ones([2, 1, 3, 3]))), "mask of four axes"),
        ("MultiHeadAttention", apart(past=4, past_sequence_length=int32([1])), "past_sequence"),
        ("RotaryEmbedding", turned(FLAT, POSITIONS, is_packed_batching=1), "is_packed_batching"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(op_type, case, named):
    with pytest.raises(ortgrad.UnsupportedError, match=f"{op_type}.*{named}"):
        ortgrad.differentiate(lone_node(op_type, case)[0])
