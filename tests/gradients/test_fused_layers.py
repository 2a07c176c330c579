"""ONNX Runtime's other fused operators, against their own kernels and finite differences."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import helper

import ortgrad
from tests.gradients.fused import MICROSOFT, check_fused, int32, kernel_cases, lone_node
from tests.onnx_check import check_against, check_model, gradients, ints, make_model, normal, run

X = normal(2, 3, 8)
NORM = {"input": X, "skip": normal(2, 3, 8, seed=1), "gamma": normal(8)}
SUM = ["y0", "", "", "y3"]
SKIPS = {
    "sum": NORM | {"bias": normal(8, seed=2), "outputs": SUM, "epsilon": 0.1},
    "plain": NORM,
    "shared skip": NORM | {"skip": normal(1, 3, 8)},
    "skip of two axes": NORM | {"skip": normal(3, 8), "outputs": SUM},
    "rows": NORM | {"input": normal(5, 8), "skip": normal(5, 8, seed=1)},
    "statistics": NORM | {"outputs": 4},
}


@kernel_cases(SKIPS, quick=1)
@pytest.mark.parametrize("beta", [False, True])
def test_skip_normalizations(case, form, beta):
    if beta:
        check_fused("SkipLayerNormalization", case | {"beta": normal(8, seed=3)}, form)
    else:
        check_fused("SkipSimplifiedLayerNormalization", case, form)


IDS = int32([[4, 0, 4], [1, 2, 3]])
WORDS = {
    "input_ids": IDS,
    "word_embedding": normal(5, 8),
    "position_embedding": normal(6, 8),
    "gamma": normal(8),
    "beta": normal(8, seed=1),
    "outputs": 2,
}
SEGMENTS = {"segment_ids": IDS % 2, "segment_embedding": normal(2, 8)}
EMBEDDINGS = {
    "all": WORDS | SEGMENTS | {"mask": int32([[1, 1, 0], [1, 1, 1]]), "outputs": 3},
    "words": WORDS | {"epsilon": 0.1},
    "positions": WORDS | {"position_ids": IDS + 1},
    "shared positions": WORDS | SEGMENTS | {"position_ids": int32([[2, 3, 5]])},
}


@pytest.mark.parametrize("case", EMBEDDINGS.values(), ids=EMBEDDINGS)
def test_embed_layer_normalization(case):
    check_fused("EmbedLayerNormalization", case, "static")


def product(a, b, **settings):
    return {"A": normal(*a), "B": normal(*b, seed=1), **settings}


PRODUCTS = {
    "transposed": product((2, 4, 3), (5, 4), transA=1, transB=1, alpha=0.5),
    "broadcast": product((2, 1, 3, 4), (3, 4, 5)),
    "rows first": product((3, 2, 2, 4), (4, 2, 2, 5), transBatchA=1, transBatchB=1),
    "both": product((4, 2, 3), (5, 2, 4), transA=1, transB=1, transBatchA=1, transBatchB=1),
    "vector": product((4,), (5, 4), transA=1, transB=1),
}


@kernel_cases(PRODUCTS, quick=1)
def test_fused_matmul(case, form):
    check_fused("FusedMatMul", case, form)


GEMM = product((3, 4), (5, 4), C=normal(5), transB=1, alpha=0.7, beta=1.5)
GEMMS = {
    name: GEMM | {"activation": name} | {f"activation_{k}": v for k, v in parameters.items()}
    for name, parameters in {
        "LeakyRelu": {"alpha": 0.3},
        "Elu": {"alpha": 0.6},
        "HardSigmoid": {"alpha": 0.1, "beta": 0.4},
        "Selu": {"alpha": 1.2, "gamma": 0.8},
        "ThresholdedRelu": {"alpha": 0.2},
        **{name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
    }.items()
}


@kernel_cases(GEMMS, quick=1)
def test_fused_gemm(case, form):
    check_fused("FusedGemm", case, form, step=5e-4)


CONV = {"X": normal(2, 4, 4, 3), "W": normal(2, 2, 3, 2) / 3, "group": 2, "pads": [1, 0, 1, 1]}
CONVS = {
    "sum": CONV | {"B": normal(2), "Z": normal(2, 2, 4, 3), "activation": "Tanh"},
    "plain": CONV | {"strides": [2, 1], "dilations": [1, 2]},
    "Relu": CONV | {"activation": "Relu"},
    "Sigmoid": CONV | {"activation": "Sigmoid"},
    "Clip": CONV | {"activation": "Clip", "activation_params": [-0.3, 0.6]},
    "LeakyRelu": CONV | {"activation": "LeakyRelu", "activation_params": [0.3]},
    "HardSigmoid": CONV | {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]},
}


@kernel_cases(CONVS, quick=1)
def test_fused_conv(case, form):
    check_fused("FusedConv", case, form, step=5e-4)


def experts(fused=1, **settings):
    found = {"input": X, "router_probs": normal(6, 4) * 3, "k": 2}
    found |= {"fc1_experts_weights": normal(4, 6 * fused, 8) / 3}
    return found | {"fc2_experts_weights": normal(4, 8, 6) / 3} | settings


def recurrence(q, k, kv, rule, past=False, decay=None, beta=None, **settings):
    found = {"query": normal(2, 3, q * 4), "key": normal(2, 3, k * 4, seed=1) / 2}
    found |= {"value": normal(2, 3, kv * 5), "q_num_heads": q, "kv_num_heads": kv, "outputs": 2}
    found |= {"past_state": normal(2, kv, 4, 5)} if past else {}
    found |= {"decay": -abs(normal(2, 3, decay))} if decay else {}
    found |= {"beta": abs(normal(2, 3, beta)) / 2} if beta else {}
    return found | {"update_rule": rule} | settings


BIASES = {"fc1_experts_bias": normal(4, 12), "fc2_experts_bias": normal(4, 8)}
SWIGLU = {"swiglu_fusion": 1, "swiglu_limit": 1.0, "activation_alpha": 1.7, "activation_beta": 1.0}
GATED = {"X": X, "scale": normal(4), "gate": normal(2, 3, 8, seed=1)}
DECAY = {"a": X, "dt_bias": normal(8), "decay_scale": normal(8, seed=1)}
OTHERS = [
    ("TransposeMatMul", product((2, 4, 3), (4, 5), transA=1, alpha=2.0)),
    ("GatedAdd", {"X": X, "Y": normal(2, 3, 8, seed=1), "gate": normal(2, 3, 1)}),
    ("GatedRMSNorm", GATED),
    ("GatedRMSNorm", GATED | {"activation": "sigmoid", "epsilon": 0.1}),
    ("ScaledSiLU", {"X": X, "alpha": 0.6}),
    ("ScaledSiLU", {"X": X, "scale": np.float32(1.4)}),
    ("MoE", experts(2, activation_type="swiglu", normalize_routing_weights=1, **SWIGLU, **BIASES)),
    *(("MoE", experts(activation_type=name)) for name in ("relu", "gelu", "silu", "identity")),
    ("LinearAttentionGate", DECAY),
    ("LinearAttentionGate", DECAY | {"b": normal(2, 3, 8, seed=1), "outputs": 2}),
    ("LinearAttention", recurrence(2, 2, 2, "linear", scale=0.7)),
    ("LinearAttention", recurrence(4, 2, 2, "gated", past=True, decay=8)),
    ("LinearAttention", recurrence(2, 2, 2, "delta", beta=1)),
    ("LinearAttention", recurrence(2, 2, 4, "gated_delta", past=True, decay=4, beta=4)),
]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["static", "symbolic"])
@pytest.mark.parametrize(("op_type", "case"), OTHERS)
def test_the_layers_of_newer_language_models(op_type, case, form):
    check_fused(op_type, case, form, step=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [{}, {"bias": normal(3), "past_state": normal(2, 3, 6), "dilation": 2, "activation": "silu"}],
)
def test_causal_conv_with_state(more):
    case = {"input": X, "weight": normal(3, 1, 4), "outputs": 2}
    check_fused("CausalConvWithState", case | more, "static")


IMAGE = {"X": normal(2, 3, 2, 4), "gamma": normal(4), "beta": normal(4, seed=1)}
BIASED = {"X": X, "bias": normal(8)}


def group_norm(x, gamma, beta):
    return F.group_norm(x.movedim(3, 1), 2, gamma, beta).movedim(1, 3)


def skip_group_norm(x, gamma, beta, skip, bias):
    total = x + skip[:, None, None] + bias
    return group_norm(total, gamma, beta), total


WITHOUT_A_CPU_KERNEL = {
    "BiasAdd": (BIASED | {"skip": normal(2, 3, 8, seed=1)}, lambda x, b, skip: x + b + skip),
    "BiasSplitGelu": (BIASED, lambda x, b: (x + b)[..., :4] * F.gelu((x + b)[..., 4:])),
    "GemmFastGelu": (
        {"X": X, "W": normal(8, 5), "bias": normal(5)},
        lambda x, w, b: F.gelu(x @ w + b, approximate="tanh"),
    ),
    "GroupNorm": (IMAGE | {"groups": 2, "activation": 1}, lambda *xs: F.silu(group_norm(*xs))),
    "SkipGroupNorm": (
        IMAGE
        | {"skip": normal(2, 4), "bias": normal(4), "groups": 2, "activation": 0, "outputs": 2},
        skip_group_norm,
    ),
    "NhwcConv": (
        {"X": IMAGE["X"], "W": normal(5, 2, 1, 4), "B": normal(5)},
        lambda x, w, b: torch.conv2d(x.movedim(3, 1), w.movedim(3, 1), b).movedim(1, 3),
    ),
}


@pytest.mark.parametrize("op_type", WITHOUT_A_CPU_KERNEL)
def test_fusions_for_gpus_match_pytorch(op_type):
    case, reference = WITHOUT_A_CPU_KERNEL[op_type]
    check_against(reference, *lone_node(op_type, case), tolerance=1e-4)


def codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


INT4, UINT4, ROWS = ml_dtypes.int4, ml_dtypes.uint4, ints([4, 0, -1], [2, 2, 1])
TABLES = {
    "bytes": (codes("u1", 5, 16), ROWS, (5, 2), None, {}),
    "zero points": (codes("u1", 5, 32), ROWS, (5, 4), codes("u1", 5, 2), {}),
    "eight bits": (codes("u1", 5, 32), ROWS, (5, 2), codes("u1", 5, 2), {"bits": 8}),
    "uneven blocks": (codes(INT4, 5, 40), ROWS, (5, 3), codes(INT4, 5, 3), {}),
    "columns": (codes(UINT4, 32, 5), ROWS, (2, 5), None, {"gather_axis": 1, "quantize_axis": 0}),
    "one axis": (codes(INT4, 32, 2), ints(31, 3, -20), (2, 2), None, {"quantize_axis": 0}),
}


@pytest.mark.parametrize(("data", "rows", "shape", "zero", "more"), TABLES.values(), ids=TABLES)
def test_gather_block_quantized(data, rows, shape, zero, more):
    constants = {"data": data} | ({} if zero is None else {"zero": zero})
    names = ["data", "rows", "scales", "zero"][: 2 + len(constants)]
    nodes = [
        helper.make_node(
            "GatherBlockQuantized", names, ["x"], "", "", MICROSOFT, block_size=16, **more
        ),
        helper.make_node("Mul", ["x", "gain"], ["y"]),
    ]
    feeds = {"rows": rows, "scales": normal(*shape), "gain": normal(1)}
    check_model(make_model(nodes, feeds, ["y"], constants=constants), feeds)


def test_half_precision_is_normalised_in_float32():
    """The squares would overflow."""
    case = {name: x.astype("f2") for name, x in NORM.items()} | {"input": (X * 900).astype("f2")}
    node = helper.make_node("SkipSimplifiedLayerNormalization", [*case], ["y"], domain=MICROSOFT)
    model, dy = make_model([node], case, ["y"]), normal(2, 3, 8, seed=5)
    wide = {name: x.astype("f4") for name, x in case.items()}
    expected = gradients(make_model([node], wide, ["y"]), wide, {"y": dy})
    found = gradients(model, case, {"y": dy.astype("f2")})
    for name, y in (expected | run(model, case)).items():
        np.testing.assert_allclose(found[name], y, atol=2e-3 * abs(y).max(), err_msg=name)


@pytest.mark.parametrize(
    ("op_type", "case", "named"),
    [
        ("FusedConv", CONV | {"activation": "Mish"}, "activation 'Mish'"),
        ("MoE", experts(use_sparse_mixer=1), "use_sparse_mixer"),
        ("MoE", experts(activation_type="geglu"), "geglu"),
        ("FusedMatMul", PRODUCTS["transposed"] | {"outputs": 2}, "output 'y1'"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(op_type, case, named):
    with pytest.raises(ortgrad.UnsupportedError, match=f"{op_type}.*{named}"):
        ortgrad.differentiate(lone_node(op_type, case)[0])
