import numpy as np
import pytest
from onnx import TensorProto

import ortgrad
from tests.onnx_check import check_node, gradients, node_model, normal


def codes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(np.uint8)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((), {}),
        ((1,), {}),
        ((5,), {}),
        ((3,), {"axis": -2}),
        ((3, 3), {"axis": 1, "block_size": 2, "opset": 21}),
    ],
)
def test_dequantize_linear(shape, settings):
    inputs = codes(3, 5), normal(*shape), codes(*shape)
    check_node("DequantizeLinear", *inputs, forms=["static", "runtime"], **settings)


def test_a_quantised_input_is_refused():
    model, _ = node_model("DequantizeLinear", codes(3), normal(), form="runtime", opset=21)
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT8E5M2
    with pytest.raises(ortgrad.UnsupportedError, match=r"DequantizeLinear.*only its scale"):
        ortgrad.differentiate(model)


def test_bit_cast_to_the_same_type():
    check_node("BitCast", normal(3), to=TensorProto.FLOAT, opset=26, forms=["static"])


def test_bit_cast_to_another_float_is_refused():
    model, _ = node_model("BitCast", normal(3, dtype=np.float16), to=TensorProto.FLOAT16, opset=26)
    model.graph.node[0].attribute[0].i = TensorProto.BFLOAT16
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.BFLOAT16
    with pytest.raises(ortgrad.UnsupportedError, match=r"BitCast.*no derivative"):
        ortgrad.differentiate(model)


MICROSOFT = {"domain": "com.microsoft", "N": 3, "K": 40, "block_size": 16}


@pytest.mark.parametrize(
    ("bits", "optional"),
    [
        (4, []),
        (2, [codes(3, 1)]),
        (4, [codes(3, 2)]),
        (8, [codes(3, 3), None, normal(3)]),
        (4, [None, codes(40).astype(np.int32) % 3]),
        (4, [normal(3, 3) + 7]),
    ],
)
def test_matmul_nbits(bits, optional):
    inputs = normal(2, 2, 40), codes(3, 3, 2 * bits), normal(3, 3) / 2**bits, *optional
    check_node("MatMulNBits", *inputs, bits=bits, forms=["static"], **MICROSOFT)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_matmul_bnb4(quant_type):
    inputs = normal(2, 2, 40), codes(60), normal(8)
    check_node("MatMulBnb4", *inputs, quant_type=quant_type, forms=["symbolic"], **MICROSOFT)


@pytest.mark.parametrize(
    ("op_type", "weights", "settings"),
    [
        ("MatMulBnb4", [codes(128), normal(16)], {"quant_type": 0, "transB": 0}),
        ("MatMulNBits", [codes(16, 1, 8), normal(16, 1), codes(16, 1), np.zeros(16, np.int32)], {}),
    ],
)
def test_what_the_kernel_gets_wrong_is_refused(op_type, weights, settings):
    settings = MICROSOFT | settings | {"N": 16, "K": 16}
    model, _ = node_model(op_type, normal(2, 16), *weights, **settings)
    with pytest.raises(ortgrad.UnsupportedError, match=op_type):
        ortgrad.differentiate(model)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_bnb4_codes_are_the_kernels(quant_type):
    settings = {"N": 1, "K": 16, "block_size": 16, "quant_type": quant_type}
    every = np.arange(0, 16, 2, dtype=np.uint8) * 17 + 1
    inputs = np.eye(16, dtype=np.float32), every, np.ones(1, np.float32)
    model, feeds = node_model("MatMulBnb4", *inputs, domain="com.microsoft", **settings)
    found = gradients(model, feeds, {"y0": np.ones((16, 1), np.float32)})
    np.testing.assert_allclose(found["x0.grad"][0], found["y0"][:, 0], rtol=1e-6)
