"""Each check also compares the body's forward values with those of ONNX Runtime's kernel."""

import numpy as np
import pytest

import ortgrad
from tests.onnx_check import check_against, check_node, ints, node_model, normal

Q, K, V = normal(2, 4, 3, 2), normal(2, 2, 5, 2), normal(2, 2, 5, 3)
PAST = normal(2, 2, 2, 2), normal(2, 2, 2, 3)
MASK = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], bool)


def check(*inputs, opset=24, forms=("symbolic",), order=1, **settings):
    check_node("Attention", *inputs, opset=opset, forms=forms, order=order, **settings)


def test_attention():
    check(Q, K, V, normal(3, 5), is_causal=1, opset=23, forms=["static", "symbolic"], order=2)


def test_packed_heads():
    inputs = normal(2, 3, 8), normal(2, 5, 4), normal(2, 5, 6)
    check(*inputs, q_num_heads=4, kv_num_heads=2, scale=0.3, softmax_precision=1)


@pytest.mark.parametrize("mode", range(4))
def test_cache_and_scores(mode):
    mask = normal(2, 1, 3, 7)
    check(Q, K, V, mask, *PAST, softcap=1.5, qk_matmul_output_mode=mode, outputs=4)


def test_causal_after_a_cache():
    check(Q, K, V, None, *PAST, is_causal=1, outputs=3)


@pytest.mark.parametrize("is_causal", [0, 1])
def test_lengths(is_causal):
    check(Q, K, V, None, None, None, ints(2, 4), is_causal=is_causal, forms=["runtime"])


@pytest.mark.parametrize("is_causal", [0, 1])
def test_windows(is_causal):
    windows = {"left_window_size": 1, "right_window_size": -1 if is_causal else 2}
    check(Q, K, V, is_causal=is_causal, opset=25, **windows)


def test_short_mask():
    check(Q, K, V, normal(3, 4), None, None, ints(3, 4), opset=25)


def test_a_mask_of_one_key_is_refused():
    model, _ = node_model("Attention", Q, K, V, normal(3, 5), opset=23)
    model.graph.input[3].type.tensor_type.shape.dim[1].dim_value = 1
    with pytest.raises(ortgrad.UnsupportedError, match=r"Attention.*Expand the mask"):
        ortgrad.differentiate(model)


@pytest.mark.parametrize("mask", [MASK, np.where(MASK, normal(3, 5), -np.inf).astype(np.float32)])
def test_fully_masked_rows_match_pytorch(mask):
    from torch.nn.functional import scaled_dot_product_attention as attend

    model, feeds = node_model("Attention", Q, K, V, mask, opset=24, form="runtime")
    check_against(lambda *inputs: attend(*inputs, enable_gqa=True), model, feeds)


@pytest.mark.parametrize(
    ("x", "cache", "positions", "settings"),
    [
        ((2, 2, 3, 4), (2, 3, 2), None, {}),
        ((2, 2, 3, 6), (5, 2), ints(0, 4, 4, 1, 2, 0), {"rotary_embedding_dim": 4}),
        ((2, 3, 8), (5, 2), ints(0, 4, 4, 1, 2, 0), {"num_heads": 2, "interleaved": 1}),
        ((2, 2, 3, 6), (2, 3, 1), None, {"rotary_embedding_dim": 2, "interleaved": 1}),
    ],
)
def test_rotary_embedding(x, cache, positions, settings):
    positions = None if positions is None else positions.reshape(2, 3)
    inputs = normal(*x), normal(*cache), normal(*cache, seed=1), positions
    check_node("RotaryEmbedding", *inputs, opset=23, forms=["static"], **settings)
    check_node("RotaryEmbedding", *inputs, opset=23, forms=["runtime"], order=1, **settings)
