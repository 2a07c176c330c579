"""Making every node one that the runtime has a kernel for, at no loss of precision."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from onnx_ir import DataType, Graph, Node, TensorType, Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder, schema, type_names
from ortgrad.graph.functions import as_tuple, expand, rewrite
from ortgrad.graph.operators import elementary, special
from ortgrad.graph.values import attribute, attributes, inputs, opset, source
from ortgrad.passes.simplify import Rule
from ortgrad.passes.upgrade import upgrade

# Takes a domain, an operator, the opset that defined it, and its type parameters.
HasKernel = Callable[[str, str, int, Mapping[str, str]], bool]

_INTEGERS = (DataType.INT32, DataType.INT64, DataType.DOUBLE)
# Types that hold every value of another. float64 has none, so it is never narrowed.
_WIDER: dict[DataType, tuple[DataType, ...]] = {
    DataType.FLOAT16: (DataType.FLOAT,),
    DataType.BFLOAT16: (DataType.FLOAT,),
    DataType.BOOL: (DataType.UINT8, *_INTEGERS),
    DataType.UINT8: _INTEGERS,
    DataType.INT8: _INTEGERS,
    DataType.INT16: _INTEGERS,
    DataType.INT32: _INTEGERS[1:],
}


def _unary(function: Callable[[Builder, Value], Value]) -> Rule:
    return lambda op, node: function(op, inputs(node)[0])


# These go before an operator's own function body, whose constants are float32.
COMPOSED: dict[str, Rule] = {
    "Acos": _unary(elementary.acos),
    "Acosh": _unary(elementary.acosh),
    "Asin": _unary(elementary.asin),
    "Asinh": _unary(elementary.asinh),
    "Atan": _unary(elementary.atan),
    "Atanh": _unary(elementary.atanh),
    "Cosh": _unary(elementary.cosh),
    "Erf": _unary(special.erf),
    "Gelu": lambda op, n: _gelu(op, n),
    "Gemm": lambda op, n: _gemm(op, n),
    "HardSwish": _unary(lambda op, x: op.Div(op.Mul(x, op.Clip(op.Add(x, 3), 0, 6)), 6)),
    "Relu": _unary(lambda op, x: op.Max(x, 0)),
    "Sinh": _unary(elementary.sinh),
    "Softplus": _unary(elementary.softplus),
    "Tan": _unary(elementary.tan),
}


def legalize(graph: Graph, has_kernel: HasKernel) -> None:
    """Widen or compose each standard node that has no kernel, or raise UnsupportedError."""
    runs = functools.cache(functools.partial(_runs, has_kernel))
    for body in walk.all_graphs(graph):
        op = Builder(body)
        for node in body:
            if not node.domain and node.op_type not in ("Constant", "If", "Loop", "Scan"):
                _ = rewrite(op, node, upgrade) or rewrite(op, node, functools.partial(_legal, runs))
    walk.prune(graph)


def _runs(has_kernel: HasKernel, op_type: str, version: int, *types: tuple[str, DataType]) -> bool:
    formal: Any = schema(op_type, version)
    names = {name: f"tensor({dtype.name.lower()})" for name, dtype in types}
    allowed = {entry.type_param_str: entry.allowed_type_strs for entry in formal.type_constraints}
    valid = all(text in allowed.get(name, [name]) for name, text in names.items())
    return valid and has_kernel("", op_type, formal.since_version, names)


def _legal(runs: Callable[..., bool], op: Builder, node: Node) -> Any:
    types = _type_parameters(node)
    if runs(node.op_type, opset(node), *types.items()):
        return None
    for wider in _widenings(types) if node.op_type != "Cast" else ():
        if runs(node.op_type, opset(node), *wider.items()):
            return _between_casts(op, node, wider)
    if (results := COMPOSED.get(node.op_type, expand)(op, node)) is not None:
        return results
    kinds = " and ".join(dict.fromkeys(dtype.name.lower() for dtype in types.values()))
    raise UnsupportedError(f"ONNX Runtime has no {node.op_type} for {kinds}", source(node))


def _type_parameters(node: Node) -> dict[str, DataType]:
    found: dict[str, DataType] = {}
    for kind, values in (("inputs", node.inputs), ("outputs", node.outputs)):
        names = type_names(node.op_type, opset(node), len(values), kind)
        for name, value in zip(names, values, strict=True):
            if value is not None and isinstance(value.type, TensorType):
                found.setdefault(name, value.type.dtype)
    return found


def _widenings(types: dict[str, DataType]) -> Iterator[dict[str, DataType]]:
    """Each narrow type widened wherever it appears, then in one parameter at a time."""
    for narrow in dict.fromkeys(types.values()):
        for wide in _WIDER.get(narrow, ()):
            yield {name: wide if dtype == narrow else dtype for name, dtype in types.items()}
            yield from ({**types, name: wide} for name in types if types[name] == narrow)


def _between_casts(op: Builder, node: Node, types: dict[str, DataType]) -> Any:
    names = type_names(node.op_type, opset(node), len(node.inputs))
    operands = [x and op.cast(x, types[name]) for name, x in zip(names, inputs(node), strict=True)]
    settings = attributes(node)
    if node.op_type == "ConstantOfShape":
        settings["value"] = settings["value"].numpy().astype(types["T2"].numpy())
    results = op.emit(node.op_type, *operands, _outputs=len(node.outputs), **settings)
    pairs = zip(as_tuple(results), node.outputs, strict=True)
    return [op.cast_like(op.like(new, old), old) if old.dtype else new for new, old in pairs]


def _gelu(op: Builder, node: Node) -> Any:
    x = inputs(node)[0]
    if attribute(node, "approximate") == "tanh":
        cubic = op.Add(x, op.Mul(op.Pow(x, 3), 0.044715))
        step = op.Tanh(op.Mul(cubic, math.sqrt(2 / math.pi)))
    else:
        step = op.Erf(op.Mul(x, math.sqrt(0.5)))
    return op.Mul(op.Mul(x, 0.5), op.Add(step, 1))


def _gemm(op: Builder, node: Node) -> Any:
    (a, b, bias), settings = inputs(node, 3), attributes(node)
    a, b = (op.Transpose(x) if settings.get(f"trans{n}") else x for n, x in (("A", a), ("B", b)))
    y = op.Mul(op.MatMul(a, b), settings.get("alpha", 1))
    return y if bias is None else op.Add(y, op.Mul(bias, settings.get("beta", 1)))
