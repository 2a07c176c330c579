"""Finding a model's linear, convolutional and recurrent layers, quantised or not."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx_ir import DataType, Graph, Node, Value

from ortgrad.errors import UnsupportedError
from ortgrad.export.lora.editing import builder_after, replace
from ortgrad.export.onnx_model.stored_tensors import data_of
from ortgrad.graph import inference, notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT
from ortgrad.graph.values import attribute, attributes, inputs, is_float, produced_by
from ortgrad.ops.packed_matmul import bnb4_weights, nbits_weights
from ortgrad.ops.quantization import is_per_tensor, qdq_form, scaled_conv, scaled_product

# The positions at which each operator takes a weight.
_FLOAT = {
    "": {
        "Conv": (1,), "ConvTranspose": (1,), "GRU": (1, 2), "Gemm": (0, 1), "LSTM": (1, 2),
        "MatMul": (0, 1), "RNN": (1, 2),
    },
    MICROSOFT: {
        "Attention": (1,), "FusedConv": (1,), "FusedGemm": (0, 1), "FusedMatMul": (0, 1),
        "GemmFastGelu": (1,),
    },
}  # fmt: skip
_QUANTIZED = {
    "": {
        "ConvInteger": (1,), "MatMulInteger": (0, 1), "QLinearConv": (3,), "QLinearMatMul": (0, 3),
    },
    MICROSOFT: {
        "DynamicQuantizeLSTM": (1, 2), "DynamicQuantizeMatMul": (1,), "MatMulBnb4": (1,),
        "MatMulIntegerToFloat": (0, 1), "MatMulNBits": (1,), "QAttention": (1,), "QGemm": (0, 3),
        "QLinearConv": (3,),
    },
}  # fmt: skip
# These operators may lie between a stored tensor and its layer. They mean the same in every opset.
_PREPARING = {
    "Cast", "DequantizeLinear", "Expand", "Identity", "Mul", "QuantizeLinear", "Reshape", "Sub",
    "Transpose",
}  # fmt: skip
_RECURRENT = ("GRU", "LSTM", "RNN")


class Site(NamedTuple):
    """An input of a node that is computed only from a stored weight."""

    node: Node
    position: int
    weight: Value

    @property
    def name(self) -> str:
        return str(notes.NAME.of(self.weight))


class FloatForm(NamedTuple):
    """The float equivalent of a node that may be quantised.

    `node` is the float operator that takes the weight. `results` can replace `outputs`, which are
    the original values.
    """

    node: Node
    outputs: Sequence[Value]
    results: Sequence[Value]


class Layer(NamedTuple):
    """A site, with its node's float form and the weight's position among that form's inputs."""

    site: Site
    form: FloatForm
    position: int

    @property
    def operand(self) -> Value:
        return inputs(self.form.node)[self.position]

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.operand.shape is not None
        return self.operand.shape.numpy()

    @property
    def rows_are_outputs(self) -> bool:
        node = self.form.node
        if node.op_type in ("Conv", "FusedConv", *_RECURRENT):
            return True
        if self.position == 0:
            return not attribute(node, "transA")
        return bool(attribute(node, "transB"))

    @property
    def features(self) -> tuple[int, int]:
        """The numbers of output and input features. Each position of a kernel counts as one."""
        split = -1 if self.form.node.op_type in _RECURRENT else 1
        rows, columns = math.prod(self.shape[:split]), math.prod(self.shape[split:])
        return (rows, columns) if self.rows_are_outputs else (columns, rows)


def sites(graph: Graph) -> Iterator[Site]:
    """Every site in a graph and its subgraphs. Call `record_names` first."""
    for node in list(graph.all_nodes()):
        for position in _positions(_FLOAT, node) + _positions(_QUANTIZED, node):
            tensors = sources(inputs(node, position + 1)[position])
            weight = max(tensors, key=lambda value: data_of(value).size) if tensors else None
            if weight and notes.NAME.of(weight):
                yield Site(node, position, weight)


def layers(chosen: Sequence[Site]) -> Iterator[Layer]:
    """The layer of each site that holds a matrix or a kernel.

    This adds float forms to the graph. Pruning later removes those that are not adopted.
    """
    forms: dict[Node, FloatForm | None] = {}
    for site in chosen:
        if site.node not in forms:
            forms[site.node] = _float_form(site.node)
        if (form := forms[site.node]) is None:
            continue
        position = 1 if site.position == 3 else site.position
        layer = Layer(site, form, position)
        shape, kind = layer.operand.shape, form.node.op_type
        known = shape is not None and shape.is_static() and 0 not in shape
        stacked = "Conv" in kind or kind in _RECURRENT
        if known and is_float(layer.operand) and (len(layer.shape) == 2 or stacked):
            yield layer


def sources(value: Value | None) -> list[Value]:
    """The stored tensors that the value is computed from, or [] if it depends on anything else.

    This also infers the value's shape.
    """
    node = None if value is None else value.producer()
    if value is None or node is None:
        return [value] if value is not None and value.is_initializer() else []
    if node.op_type == "Constant":
        ir.convenience.get_const_tensor(value, propagate_shape_type=True)
        inference.infer(node)
        return [value]
    if node.op_type not in _PREPARING or node.domain not in ("", MICROSOFT):
        return []
    tensors = []
    for operand in filter(None, node.inputs):
        if not (operand_sources := sources(operand)):
            return []
        tensors += operand_sources
    inference.infer(node)
    return tensors


def evaluate(value: Value) -> np.ndarray:
    """The data of a value that is computed from stored tensors."""
    node = value.producer()
    if node is None or node.op_type == "Constant":
        return data_of(value).numpy()
    feeds = {str(x.name): evaluate(x) for x in node.inputs if x is not None}
    proto = ir.serde.serialize_node(node)
    proto.domain = ""  # com.microsoft's QuantizeLinear and DequantizeLinear equal ONNX's.
    (data,) = ReferenceEvaluator(proto).run(None, feeds)
    return np.asarray(data)


def adopt(form: FloatForm) -> None:
    """Replace the original node with its float form."""
    for old, new in zip(form.outputs, form.results, strict=False):
        if old is not new and (old.uses() or old.is_graph_output()):
            replace(old, new)


def by_weight(all_layers: Iterable[Layer]) -> dict[str, list[Layer]]:
    """Group layers by weight, to share one adapter. Layers that it does not fit are left out."""
    groups = defaultdict[str, list[Layer]](list)
    for layer in all_layers:
        group = groups[layer.site.name]
        if not group or group[0].features == layer.features:
            group.append(layer)
    return dict(groups)


def _positions(table: dict[str, dict[str, tuple[int, ...]]], node: Node) -> tuple[int, ...]:
    return table.get(node.domain, {}).get(node.op_type, ())


def _float_form(node: Node) -> FloatForm | None:
    if _positions(_FLOAT, node):
        return FloatForm(node, node.outputs, node.outputs)
    for operand in node.inputs:
        _infer_shape(operand)
    op, outputs = builder_after(node), node.outputs
    results: Sequence[Value]
    try:
        if node.op_type in ("ConvInteger", "MatMulInteger"):
            if (scaled := _scaled(node)) is None:
                return None
            last, *scales = scaled
            op, outputs, (x, w, *zeros) = builder_after(last), last.outputs, inputs(node)
            form = scaled_conv if node.op_type == "ConvInteger" else scaled_product
            results = (form(op, x, w, *scales, *zeros, **attributes(node)),)
        elif node.op_type in ("MatMulBnb4", "MatMulNBits"):
            results = (_unpacked_product(op, node),)
        else:
            results = qdq_form(op, node)
    except UnsupportedError:
        return None
    inner = results[0].producer()
    while inner and not _positions(_FLOAT, inner):
        inner = inputs(inner)[0].producer()
    return FloatForm(inner, outputs, results) if inner else None


def _infer_shape(value: Value | None) -> None:
    """Infer the shape of a scale or a zero point, which building a float form needs."""
    if not sources(value) and (node := produced_by(value, "DynamicQuantizeLinear")):
        inference.infer(node)


def _unpacked_product(op: Builder, node: Node) -> Value:
    x, _, scales, _, _, bias = inputs(node, 6)
    unpack = bnb4_weights if node.op_type == "MatMulBnb4" else nbits_weights
    y = op.MatMul(x, op.Transpose(unpack(op, node, scales), perm=[1, 0]))
    return y if bias is None else op.Add(y, bias)


def _scaled(node: Node) -> tuple[Node, Value, Value] | None:
    """The Mul that scales an integer product, and the scales of the product's two operands.

    ONNX Runtime's quantiser writes `Mul(Cast(product), Mul(first_scale, second_scale))`.
    """
    cast = _only_consumer(node, "Cast")
    last = cast and _only_consumer(cast, "Mul")
    if not cast or not last or attribute(cast, "to") != DataType.FLOAT:
        return None
    other = next((x for x in last.inputs if x is not cast.outputs[0]), None)
    if (both := produced_by(other, "Mul")) is None:
        return None
    scales = inputs(both)
    for scale in scales:
        _infer_shape(scale)
    weight = 1 if sources(node.inputs[1]) else 0
    if not sources(scales[weight]) or not is_per_tensor(scales[1 - weight]):
        scales.reverse()
    known = sources(scales[weight]) and is_per_tensor(scales[1 - weight])
    return (last, scales[0], scales[1]) if known else None


def _only_consumer(node: Node, op_type: str) -> Node | None:
    y = node.outputs[0]
    if len(y.uses()) != 1 or y.is_graph_output():
        return None
    (consumer,) = y.consumers()
    return consumer if (consumer.domain, consumer.op_type) == ("", op_type) else None
