"""The CPU kernels that an exported file may rely on: those of ONNX Runtime 1.22, at opset 20.

The tables are that release's kernel registry on x86-64. Later releases have all of these kernels.
"""

from __future__ import annotations

import onnx
from onnx import TensorProto

from ortgrad.graph.builder import schema, type_names
from ortgrad.graph.values import OPSET

_SIGNED, _UNSIGNED = "int8 int16 int32 int64", "uint8 uint16 uint32 uint64"
_NUMBERS = f"float double {_SIGNED} {_UNSIGNED}"

# Each list of types, with the operators that have kernels for only those types. Other operators
# have every type that ONNX allows. `Name.T2` restricts that type parameter, and a plain name
# restricts the first input's.
_ONLY = {
    "": """Bernoulli CastLike CenterCropPad DeformConv HardSwish ImageDecoder Mish
        NegativeLogLikelihoodLoss SequenceMap SoftmaxCrossEntropyLoss""",
    "float": """Acos Acosh Asin Asinh Atan Atanh AveragePool Col2Im Conv ConvTranspose Cos Cosh Det
        Elu Erf Gelu GlobalAveragePool GlobalLpPool GlobalMaxPool HardSigmoid Hardmax
        InstanceNormalization LRN LayerNormalization.U LeakyRelu LpPool MaxRoiPool MaxUnpool Mean
        MeanVarianceNormalization MelWeightMatrix.T2 Multinomial PRelu RNN Selu Sinh Softplus
        Softsign Tan ThresholdedRelu""",
    "float double": """AffineGrid BatchNormalization Ceil DFT Dropout Dropout.T1 Exp Floor GRU Gemm
        GridSample LSTM Log LogSoftmax LpNormalization RandomNormal.T RandomNormalLike.T2
        RandomUniform.T RandomUniformLike.T2 Reciprocal RoiAlign STFT Sigmoid Sin Softmax
        SpaceToDepth Sqrt Sum Tanh""",
    "float double int32 int64": """CumSum Einsum Pow Pow.T1 ReduceL1 ReduceL2 ReduceLogSum
        ReduceLogSumExp ReduceMean ReduceProd ReduceSum ReduceSumSquare TopK""",
    _NUMBERS: """Abs Add BlackmanWindow.T2 Div Greater GreaterOrEqual HammingWindow.T2 HannWindow.T2
        Less LessOrEqual MelWeightMatrix.T3 Mul Sub""",
    f"{_NUMBERS} bool": "Equal Size Tile",
    f"{_NUMBERS} bool float16": "Expand",
    f"{_NUMBERS} float16": "Mod",
    f"float double {_SIGNED}": "Neg",
    "float double bool int8 int32 int64 uint8 uint32 uint64": "Pad",
    "float double bool int8 int32 int64 uint8": "ReduceMax ReduceMin",
    "float double bool int64": "Trilu",
    "float double int8 int32 int64 uint8": "ArgMax ArgMin",
    "float double int8 int32": "Relu",
    "float double int8 int64": "Unique",
    "float double int8 uint8": "MaxPool",
    "float double int32 int64 uint8": "Where.T",
    "float double int32 int64 uint32 uint64": "MatMul",
    "float double int32 int64 uint64": "EyeLike EyeLike.T2",
    "float double uint8": "DepthToSpace",
    "float bool int32 int64 uint8": "NonZero",
    "float int8 int32 uint8": "Resize",
    "float16 float": "DequantizeLinear.T2 QuantizeLinear",
    "float16 float double": "LayerNormalization",
    "float16 float double int8 int32 int64 uint8 uint32 uint64": "Clip",
    "float16 float double int32 int64 uint32 uint64": "Max Min",
    "float16 float double int32 int64": "SplitToSequence",
    "uint8": "ConvInteger ConvInteger.T2",
    "uint8 uint32 uint64": "BitShift",
}
_TYPES = {name: kinds.split() for kinds, names in _ONLY.items() for name in names.split()}

# Operators that take only some combinations of types, listed in the order of the inputs.
_QUANTIZED = ("uint8 float uint8 uint8", "uint8 float int8 uint8", "int8 float int8 int8")
_COMBINATIONS = {
    "BatchNormalization": ("float float float", "double double double"),
    "GridSample": ("float float", "double double"),
    "MatMulInteger": ("uint8 uint8 int32", "uint8 int8 int32", "int8 int8 int32"),
    "QLinearConv": _QUANTIZED,
    "QLinearMatMul": _QUANTIZED,
    "OneHot": (
        "float float float", "int32 float float", "int32 int32 float", "int64 float float",
        "int64 float int32", "int64 int32 float", "int64 int64 float", "int64 int64 int64",
        "float int64 int64",
    ),
}  # fmt: skip


def has_kernel(model: bytes) -> bool:
    """Whether ONNX Runtime 1.22 has a kernel for the only node of a serialized model."""
    graph = onnx.load_from_string(model).graph
    op_type, types = graph.node[0].op_type, _type_parameters(graph)
    formal = schema(op_type, OPSET)
    if formal is None:
        return False
    allowed = {entry.type_param_str: entry.allowed_type_strs for entry in formal.type_constraints}
    for position, (name, kind) in enumerate(types.items()):
        if f"tensor({kind})" not in allowed.get(name, [name]):
            return False
        only = _TYPES.get(f"{op_type}.{name}", None if position else _TYPES.get(op_type))
        if only is not None and kind not in only:
            return False
    if op_type in _COMBINATIONS:
        together = " ".join(types.values()) + " "  # An optional input may add a type at the end.
        return any(together.startswith(f"{start} ") for start in _COMBINATIONS[op_type])
    return True


def _type_parameters(graph: onnx.GraphProto) -> dict[str, str]:
    """The element type that each type parameter of the node stands for, if it is a tensor's."""
    node, parameters = graph.node[0], {}
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)}
    for kind, values in (("inputs", node.input), ("outputs", node.output)):
        names = type_names(node.op_type, OPSET, len(values), kind)
        for name, value in zip(names, values, strict=True):
            if types.get(value):
                parameters[name] = TensorProto.DataType.Name(types[value]).lower()
    return parameters
