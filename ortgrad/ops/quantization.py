"""Each integer operator in QDQ form: a float operator between DequantizeLinear and QuantizeLinear.

A form is called as `form(op, *inputs, **attributes)`, and returns the operator's outputs. They
equal the integer kernel's up to float rounding. An int32 output is returned as floats.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType, Node, Value

from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT, as_tuple
from ortgrad.graph.shape_rules import shape_rule
from ortgrad.graph.values import attributes, inputs, rank
from ortgrad.graph.walk import copy_value
from ortgrad.ops.channels_last import to_first, to_last

Form = Callable[..., Any]
QDQ_FORMS: dict[tuple[str, str], Form] = {}


def qdq_form(op: Builder, node: Node) -> tuple[Value, ...]:
    form = QDQ_FORMS[node.domain, node.op_type]
    return as_tuple(form(op, *inputs(node), **attributes(node)))


def is_per_tensor(x: Value | None) -> bool:
    """Whether a scale or a zero point is absent or applies to the whole tensor."""
    return x is None or (x.shape is not None and all(size == 1 for size in x.shape))


@formula
def dequantize(op: Builder, x: Value, scale: Value, zero: Value | None, axis: int = -1) -> Value:
    """`(x - zero) * scale`. A 1-D scale or zero point lies along `axis`, and others broadcast."""
    if is_per_tensor(scale) and is_per_tensor(zero):
        return op.DequantizeLinear(x, op.reshape(scale, []), zero and op.reshape(zero, []))
    if all(v is None or rank(v) <= 1 for v in (scale, zero)):
        if zero is not None:
            scale = op.expand_like(scale, zero) if is_per_tensor(scale) else scale
            zero = op.expand_like(zero, scale)
        return op.DequantizeLinear(x, scale, zero, axis=axis)
    levels = op.cast_like(x, scale)
    return (levels if zero is None else levels - op.cast_like(zero, scale)) * scale


def _quantize(op: Builder, y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    zero = op.cast_like(0, like) if zero is None else op.reshape(zero, [])
    return op.QuantizeLinear(y, op.reshape(scale, []), zero)


def _form(op_type: str, *domains: str) -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        for domain in domains or (MICROSOFT,):
            QDQ_FORMS[domain, op_type] = form
            if domain:
                # onnx-shape-inference 0.4 gives a quantized pool's result the shape of its input.
                shape_rule(op_type, domain)(_infer_from_form)
        return form

    return register


def _infer_from_form(node: Node) -> None:
    scratch = Builder(ir.Graph((), (), nodes=()))
    placeholders = [value and copy_value(value) for value in node.inputs]
    results = QDQ_FORMS[node.domain, node.op_type](scratch, *placeholders, **attributes(node))
    for output, result in zip(node.outputs, as_tuple(results), strict=False):
        output.type, output.shape = result.type, result.shape


@shape_rule("QuantizeLinear", MICROSOFT)
@shape_rule("DequantizeLinear", MICROSOFT)
def _qdq_shapes(node: Node) -> None:
    (x, scale, zero), y = inputs(node, 3), node.outputs[0]
    y.shape = x.shape
    if node.op_type == "DequantizeLinear":
        y.type = scale.type
    else:
        y.type = ir.TensorType(DataType.UINT8) if zero is None else zero.type


@shape_rule("DynamicQuantizeLinear", since=11)
def _dynamic_shapes(node: Node) -> None:
    """The rule in onnx-shape-inference 0.4 gives up on an input with an unnamed dimension."""
    kinds = DataType.UINT8, DataType.FLOAT, DataType.UINT8
    shapes = inputs(node)[0].shape, ir.Shape([]), ir.Shape([])
    for y, kind, shape in zip(node.outputs, kinds, shapes, strict=False):
        y.type, y.shape = ir.TensorType(kind), shape


@_form("MatMulIntegerToFloat")
@formula
def scaled_product(
    op: Builder,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = op.MatMul(dequantize(op, a, a_scale, a_zero, -2), dequantize(op, b, b_scale, b_zero))
    return y if bias is None else y + bias


def scaled_conv(
    op: Builder,
    x: Value,
    w: Value,
    x_scale: Value,
    w_scale: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    bias: Value | None = None,
    **window: Any,
) -> Value:
    x, w = dequantize(op, x, x_scale, x_zero), dequantize(op, w, w_scale, w_zero, 0)
    return op.Conv(x, w, bias, **window)


@_form("MatMulInteger", "")
def _matmul_integer(op: Builder, a: Value, b: Value, *zeros: Value) -> Value:
    one = op.const(1.0)
    return scaled_product(op, a, b, one, one, *zeros)


@_form("ConvInteger", "")
def _conv_integer(op: Builder, x: Value, w: Value, *zeros: Value, **window: Any) -> Value:
    one = op.const(1.0)
    return scaled_conv(op, x, w, one, one, *zeros, **window)


@_form("DynamicQuantizeMatMul")
def _dynamic_product(op: Builder, x: Value, b: Value, b_scale: Value, *rest: Value) -> Value:
    a, a_scale, a_zero = op.DynamicQuantizeLinear(x, _outputs=3)
    return scaled_product(op, a, b, a_scale, b_scale, a_zero, *rest)


@_form("QLinearMatMul", "")
def _product(op: Builder, *operands: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    return _quantize(op, scaled_product(op, a, b, a_scale, b_scale, a_zero, b_zero), scale, zero, a)


@_form("QLinearConv", "", MICROSOFT)
def _conv(op: Builder, *operands: Value, channels_last: int = 0, **window: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = _padded(operands, 9)
    bias = bias and dequantize(op, bias, op.Mul(x_scale, w_scale), None, 0)
    x = _channels_first(op, x, channels_last)
    y = scaled_conv(op, x, w, x_scale, w_scale, x_zero, w_zero, bias, **window)
    return _quantize(op, _channels_last(op, y, channels_last), scale, zero, x)


@_form("QGemm")
@formula
def _gemm(op: Builder, *operands: Value, **settings: Any) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, c, scale, zero = _padded(operands, 9)
    if c is not None:
        unit = a_scale * b_scale * settings.get("alpha", 1.0)
        c = op.cast_like(c, unit) * unit
    b = dequantize(op, b, b_scale, b_zero, 0 if settings.get("transB") else 1)
    y = op.Gemm(dequantize(op, a, a_scale, a_zero), b, c, **settings)
    return y if scale is None else _quantize(op, y, scale, zero, a)


def _binary(op_type: str, op: Builder, *operands: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = _padded(operands, 8)
    y = op.emit(op_type, dequantize(op, a, a_scale, a_zero), dequantize(op, b, b_scale, b_zero))
    return _quantize(op, y, scale, zero, a)


def _unary(
    op_type: str, op: Builder, *operands: Value, channels_last: int = 0, **rest: Any
) -> Value:
    x, x_scale, x_zero, scale, zero = _padded(operands, 5)
    real = _channels_first(op, dequantize(op, x, x_scale, x_zero), channels_last)
    y = _channels_last(op, op.emit(op_type, real, **rest), channels_last)
    return _quantize(op, y, scale, zero, x)


for _name in ("Add", "Mul"):
    _form(f"QLinear{_name}")(functools.partial(_binary, _name))
for _name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid"):
    _form(f"QLinear{_name}")(functools.partial(_unary, _name))


@_form("QLinearSoftmax")
def _softmax(op: Builder, *operands: Value, opset: int, axis: int | None = None) -> Value:

    x, x_scale, x_zero, scale, zero = _padded(operands, 5)
    real = dequantize(op, x, x_scale, x_zero)
    if opset >= 13:
        y = op.Softmax(real, axis=-1 if axis is None else axis)
    else:
        rows = op.Flatten(real, axis=-1 if axis is None else axis)
        y = op.reshape_like(op.Softmax(rows, axis=1), real)
    return _quantize(op, y, scale, zero, x)


@_form("QLinearConcat")
def _concat(op: Builder, scale: Value, zero: Value, *operands: Value, axis: int) -> Value:
    triples = zip(operands[::3], operands[1::3], operands[2::3], strict=True)
    y = op.Concat(*(dequantize(op, *triple) for triple in triples), axis=axis)
    return _quantize(op, y, scale, zero, operands[0])


@_form("QLinearWhere")
def _where(op: Builder, condition: Value, *operands: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    y = op.Where(condition, dequantize(op, a, a_scale, a_zero), dequantize(op, b, b_scale, b_zero))
    return _quantize(op, y, scale, zero, a)


@_form("QAttention")
def _attention(op: Builder, *operands: Value, **settings: Any) -> Any:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = _padded(operands, 9)
    x, w = dequantize(op, x, x_scale, x_zero), dequantize(op, w, w_scale, w_zero)
    count = 1 if past is None else 2
    return op.Attention(x, w, bias, mask, past, _domain=MICROSOFT, _outputs=count, **settings)


@_form("DynamicQuantizeLSTM")
def _lstm(op: Builder, *operands: Value, **settings: Any) -> Any:
    """The integer kernel also quantizes each step's input and state. This form does not."""
    x, w, r, *rest, w_scale, w_zero, r_scale, r_zero = operands

    def matrices(codes: Value, *parameters: Value) -> Value:
        scale, zero = (op.Reshape(each, [op.size(codes, 0), 1, -1]) for each in parameters)
        return op.Transpose(dequantize(op, codes, scale, zero), perm=[0, 2, 1])

    w, r = matrices(w, w_scale, w_zero), matrices(r, r_scale, r_zero)
    return op.LSTM(x, w, r, *rest, _outputs=3, **settings)


def _padded(operands: tuple[Value, ...], count: int) -> list[Any]:
    return [*operands, *[None] * (count - len(operands))]


def _channels_first(op: Builder, x: Value, channels_last: int) -> Value:
    return op.Transpose(x, perm=to_first(rank(x))) if channels_last else x


def _channels_last(op: Builder, x: Value, channels_last: int) -> Value:
    return op.Transpose(x, perm=to_last(rank(x))) if channels_last else x
