"""Running the translations in onnxscript's `torch_lib` with our builder.

onnxscript takes about a second to import. So the nodes that each translation emits are recorded in
the disk cache, and onnxscript is imported only on a cache miss. No other module imports it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from ortgrad.capture.tape import Slot, Tape
from ortgrad.capture.translator import Translator, overloads, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.sizes import Symbolic
from ortgrad.graph.values import constant, rank, symbolic_value
from ortgrad.store import digest, open_store, source_digest
from ortgrad.torch_internals import OpOverload, OpOverloadPacket, pytree

_REFUSED = b"refused"  # The recording of a call that onnxscript cannot translate.


def adopt(*operators: OpOverload | OpOverloadPacket, promote: int = 0, unify: int = 0) -> None:
    """Use onnxscript's translation, for operators where it keeps PyTorch's values and gradient.

    The first `promote` arguments are cast to the result's type beforehand. Alternatively, the first
    `unify` arguments are cast to their common type.
    """
    for func in overloads(operators):
        translation(func)(_translation(func, promote, unify))


def _translation(func: OpOverload, promote: int, unify: int) -> Callable[..., Any]:
    def translate(op: Translator, *args: Any, **kwargs: Any) -> Any:
        leading = op.unify(*args[:unify]) if unify else op.promote(*args[:promote])
        return _emit(op, func, (*leading, *args[len(leading) :]), kwargs)

    return translate


def _emit(op: Translator, func: OpOverload, args: Any, kwargs: Any) -> Any:
    """Emit onnxscript's translation of `func`, from the cache if it is there."""
    inputs: list[Value] = []

    def add_input(value: Value | Symbolic) -> Slot:
        inputs.append(op.value(value))
        return Slot(len(inputs) - 1)

    args, kwargs = pytree.tree_map_only((Value, Symbolic), add_input, (args, kwargs))
    tape, store, types = Tape(op, inputs), open_store(), [value.dtype for value in inputs]
    # Most translations never read a shape, so one entry serves their inputs of every shape.
    general_key = digest(source_digest(), func.name(), args, kwargs, op.result_dtype, types)
    exact_key = digest(general_key, *map(_inference_facts, inputs))
    if recording := store and (store.read(general_key) or store.read(exact_key)):
        result = None if recording == _REFUSED else tape.replay(recording)
    else:
        evaluator = _Evaluator(tape)
        result, recording = evaluator.run(func, args, kwargs, op.result_dtype)
        if store:
            store.write(exact_key if evaluator.shape_was_read else general_key, recording)
    if recording == _REFUSED:
        names = " and ".join(str(dtype).lower() for dtype in types)
        raise UnsupportedError(f"{func} has no translation to ONNX for {names}")
    return result


def _inference_facts(value: Value) -> Any:
    """Everything about an input that can decide the shapes inside a translation."""
    data = constant(value)
    return value.shape, symbolic_value(value), None if data is None else data.tobytes()


class _Evaluator:
    """An onnxscript evaluator that adds nodes to a tape instead of computing."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.shape_was_read = False

    def run(self, func: OpOverload, args: Any, kwargs: Any, dtype: int) -> tuple[Any, bytes]:
        """Translate a call whose result has type `dtype`. Return the result and the recording."""
        import onnxscript.evaluator
        import onnxscript.function_libs.torch_lib.ops
        from onnxscript.function_libs.torch_lib.registration import default_registry

        if func.name() not in default_registry or not default_registry[func.name()].overloads:
            return None, _REFUSED
        registered = default_registry[func.name()].overloads[0]
        function = getattr(registered, "func", None) or registered.function
        if "dtype" in list(inspect.signature(function).parameters)[len(args) :]:
            kwargs = {**kwargs, "dtype": int(dtype)}
        args, kwargs = pytree.tree_map_only(Slot, self.wrap, (args, kwargs))
        try:
            with onnxscript.evaluator.default_as(self):
                return self.tape.finish(_unwrap(function(*args, **kwargs)))
        except (AssertionError, NotImplementedError):
            # onnxscript 0.7.2 refuses some types, such as a mixture, by an assertion.
            return None, _REFUSED

    def wrap(self, slot: Slot) -> _Operand:
        return _Operand(self, slot)

    def eval_function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return function.function(*args, **kwargs)

    def eval_op(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        inputs = [self._as_vector(item) for item in _unwrap(list(args))]
        attributes = {name: value for name, value in kwargs.items() if value is not None}
        if op.name == "Constant":
            return self.wrap(self.tape.const(_constant_array(*attributes.popitem())))
        count = attributes.get("num_outputs") or len(op.op_signature.outputs)
        slots = self.tape.node(
            op.name, inputs, attributes, op.opset.domain, count, op.opset.version
        )
        results = tuple(map(self.wrap, slots))
        return results[0] if count == 1 else results

    def _as_vector(self, item: Any) -> Any:
        """Join a list of ints and scalar values into one vector. Return anything else unchanged."""
        if not isinstance(item, list | tuple) or not any(isinstance(x, Slot) for x in item):
            return item
        node = self.tape.node
        parts = [node("Reshape", [x, [1]])[0] if isinstance(x, Slot) else [x] for x in item]
        return node("Concat", parts, {"axis": 0})[0]


def _constant_array(attribute: str, data: Any) -> np.ndarray:
    if attribute == "value":
        return ir.tensor(data).numpy()
    with np.errstate(over="ignore"):
        return np.array(data, np.int64 if "int" in attribute else np.float32)


def _unwrap(tree: Any) -> Any:
    return pytree.tree_map_only(_Operand, lambda operand: operand.slot, tree)


def _operator(op_type: str, flip: bool = False) -> Callable[..., Any]:
    def method(self: _Operand, *other: Any) -> _Operand:
        operands = _unwrap([*other, self] if flip else [self, *other])
        return self.evaluator.wrap(self.evaluator.tape.node(op_type, operands)[0])

    return method


class _Operand(Value):
    """A value as `torch_lib` sees it: a type, a shape and Python's operators."""

    def __init__(self, evaluator: _Evaluator, slot: Slot) -> None:
        self.evaluator, self.slot, self.value = evaluator, slot, evaluator.tape.values[slot.index]
        super().__init__(name=self.value.name, type=self.value.type)

    @property  # type: ignore[misc]
    def shape(self) -> ir.Shape | None:  # type: ignore[override]
        self.evaluator.shape_was_read = True
        return self.value.shape

    @property
    def rank(self) -> int:
        self.evaluator.shape_was_read = True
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
