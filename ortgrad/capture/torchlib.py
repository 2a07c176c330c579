"""Running the translations of onnxscript's `torch_lib` against our builder."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType, Value

from ortgrad.capture.translator import Translator, overloads, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph import inference
from ortgrad.graph.sizes import Symbolic
from ortgrad.graph.values import rank
from ortgrad.torch_internals import OpOverload, OpOverloadPacket, pytree


def adopt(*operators: OpOverload | OpOverloadPacket, promote: int = 0, unify: int = 0) -> None:
    """Use onnxscript's translation, for operators where it keeps PyTorch's values and gradient.

    `promote` leading arguments are first cast to the result's type, or `unify` to a common one.
    """
    for func in overloads(operators):
        translation(func)(_translation(func, promote, unify))


def _translation(func: OpOverload, promote: int, unify: int) -> Callable[..., Any]:
    def translate(op: Translator, *args: Any, **kwargs: Any) -> Any:
        leading = op.unify(*args[:unify]) if unify else op.promote(*args[:promote])
        return stock(op, func, *leading, *args[len(leading) :], **kwargs)

    return translate


def stock(op: Translator, func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Emit onnxscript's translation of `func`."""
    # These take half a second to import, which many models never need.
    import onnxscript.evaluator
    import onnxscript.function_libs.torch_lib.ops
    from onnxscript.function_libs.torch_lib.registration import default_registry

    if func.name() not in default_registry or not default_registry[func.name()].overloads:
        raise UnsupportedError(f"{func} has no translation to ONNX")
    recorder = _Recorder(op)
    function = default_registry[func.name()].overloads[0]
    plain = getattr(function, "func", None) or function.function
    if "dtype" in inspect.signature(plain).parameters and len(args) < _position(plain, "dtype") + 1:
        kwargs["dtype"] = int(op.result_dtype)
    args, kwargs = pytree.tree_map_only((Value, Symbolic), recorder.wrap, (args, kwargs))
    with onnxscript.evaluator.default_as(recorder):
        return _unwrap(plain(*args, **kwargs))


def _position(function: Callable[..., Any], name: str) -> int:
    return list(inspect.signature(function).parameters).index(name)


def _unwrap(tree: Any) -> Any:
    return pytree.tree_map_only(_Operand, lambda operand: operand.value, tree)


def _operator(op_type: str, flip: bool = False) -> Callable[..., Any]:
    def method(self: _Operand, *other: Any) -> _Operand:
        operands = _unwrap([*other, self] if flip else [self, *other])
        return self.recorder.wrap(self.recorder.op.emit(op_type, *operands))

    return method


class _Operand(Value):
    """A value with the Python operators that `torch_lib` uses."""

    def __init__(self, recorder: _Recorder, value: Value) -> None:
        super().__init__(name=value.name, type=value.type, shape=value.shape)
        self.recorder, self.value = recorder, value

    @property
    def rank(self) -> int:
        return rank(self.value)

    def __bool__(self) -> bool:
        raise UnsupportedError("its translation branches on a value that is not known yet")

    __add__, __radd__ = _operator("Add"), _operator("Add", flip=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", flip=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", flip=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", flip=True)
    __neg__, __pow__, __matmul__ = _operator("Neg"), _operator("Pow"), _operator("MatMul")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")


class _Recorder:
    """An onnxscript evaluator that emits nodes instead of computing."""

    def __init__(self, op: Translator) -> None:
        self.op = op

    def wrap(self, value: Value | Symbolic) -> _Operand:
        return _Operand(self, self.op.value(value))

    def eval_function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return function.function(*args, **kwargs)

    def eval_op(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        inputs = [self._joined(item) for item in _unwrap(list(args))]
        attributes = {name: value for name, value in kwargs.items() if value is not None}
        if op.name == "Constant":
            return self.wrap(self._constant(*attributes.popitem()))
        count = attributes.get("num_outputs") or len(op.op_signature.outputs)
        node = self.op.node(op.name, inputs, attributes, op.opset.domain, count)
        node.version = op.opset.version
        inference.infer(node)
        results = tuple(map(self.wrap, node.outputs))
        return results[0] if count == 1 else results

    def _constant(self, kind: str, data: Any) -> Value:
        if kind == "value":
            return self.op.const(ir.tensor(data).numpy())
        return self.op.const(data, DataType.INT64 if "int" in kind else DataType.FLOAT)

    def _joined(self, item: Any) -> Any:
        """A list of ints and scalar values, as one vector."""
        if not isinstance(item, list | tuple) or not any(isinstance(x, Value) for x in item):
            return item
        parts = [self.op.Reshape(x, [1]) if isinstance(x, Value) else [x] for x in item]
        return self.op.Concat(*parts, axis=0)
