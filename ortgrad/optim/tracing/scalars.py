"""Python's numbers as values of a graph, so that a step count or a learning rate can change."""

from __future__ import annotations

import builtins
import contextlib
import math
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, Protocol

import torch
from onnx_ir import DataType, Value
from torch import Tensor

from ortgrad.errors import UnsupportedError
from ortgrad.graph.builder import Builder
from ortgrad.optim.tracing.places import is_number


class Tracer(Protocol):
    @property
    def op(self) -> Builder: ...

    def decide(self, condition: Value) -> bool: ...


def _binary(emit: Callable[[Builder, Value, Value], Value], keeps_integers: bool = True) -> Any:
    def forward(self: Scalar, other: Any, reflected: bool = False) -> Any:
        if not isinstance(other, int | float) and not is_number(other):
            return NotImplemented
        operands = (self.value, self.operand(other))[:: -1 if reflected else 1]
        integer = keeps_integers and self.is_int and isinstance(other, int)
        return Scalar(self.tracer, emit(self.tracer.op, *operands), is_int=integer)

    return forward, lambda self, other: forward(self, other, reflected=True)


def _comparison(op_type: str, if_positive: bool) -> Any:
    """A comparison method. `if_positive` is its result for a positive number and zero."""

    def compare(self: Scalar, other: Any) -> Any:
        if not isinstance(other, int | float) and not is_number(other):
            return NotImplemented
        if self.is_positive and type(other) is not Scalar and other == 0:
            return if_positive
        return self.tracer.decide(self.tracer.op.emit(op_type, self.value, self.operand(other)))

    return compare


def _floor_divide(op: Builder, a: Value, b: Value) -> Value:
    return op.Floor(op.Div(a, b))


class Scalar(torch.SymFloat):
    """A traced Python number, in float64. It is a SymFloat to pass PyTorch's argument checks."""

    def __init__(
        self, tracer: Tracer, value: Value, *, is_int: bool = False, is_positive: bool = False
    ) -> None:
        self.tracer, self.value = tracer, tracer.op.cast(value, DataType.DOUBLE)
        self.is_int, self.is_positive = is_int, is_positive

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`int` or `float`, so that `isinstance` answers as it does in eager."""
        return int if self.is_int else float

    def operand(self, x: Any) -> Value:
        return x.value if type(x) is Scalar else self.tracer.op.const(float(x), DataType.DOUBLE)

    def apply(self, op_type: str, *, is_int: bool = False) -> Scalar:
        return Scalar(self.tracer, self.tracer.op.emit(op_type, self.value), is_int=is_int)

    __add__, __radd__ = _binary(lambda op, a, b: op.Add(a, b))
    __sub__, __rsub__ = _binary(lambda op, a, b: op.Sub(a, b))
    __mul__, __rmul__ = _binary(lambda op, a, b: op.Mul(a, b))
    __truediv__, __rtruediv__ = _binary(lambda op, a, b: op.Div(a, b), keeps_integers=False)
    __pow__, __rpow__ = _binary(lambda op, a, b: op.Pow(a, b), keeps_integers=False)
    __floordiv__, __rfloordiv__ = _binary(_floor_divide)
    __mod__, __rmod__ = _binary(lambda op, a, b: op.Sub(a, op.Mul(_floor_divide(op, a, b), b)))
    __lt__, __le__ = _comparison("Less", False), _comparison("LessOrEqual", False)
    __gt__, __ge__ = _comparison("Greater", True), _comparison("GreaterOrEqual", True)
    __eq__ = _comparison("Equal", False)

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal

    def __bool__(self) -> bool:
        return self != 0

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return self.apply("Neg", is_int=self.is_int)

    def __abs__(self) -> Any:
        return self.apply("Abs", is_int=self.is_int)

    def __floor__(self) -> Any:
        return self.apply("Floor", is_int=True)

    def __ceil__(self) -> Any:
        return self.apply("Ceil", is_int=True)

    def __trunc__(self) -> Any:
        integer = self.tracer.op.Mul(self.apply("Sign").value, abs(self).apply("Floor").value)
        return Scalar(self.tracer, integer, is_int=True)

    def _refuse(self, *_: Any) -> NoReturn:
        raise UnsupportedError("its step needs the value of a number that changes between steps")

    __float__ = __int__ = __index__ = __hash__ = __round__ = __format__ = _refuse
    node = property(_refuse)

    def __repr__(self) -> str:
        return "<a number of the graph>"


def _as_number(x: Any) -> Any:
    return x.item() if isinstance(x, Tensor) else x


def _unary(original: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) == 1 and type(x := _as_number(args[0])) is Scalar:
            return traced(x)
        return original(*args, **kwargs)

    return call


def _extreme(original: Callable[..., Any], op_type: str) -> Callable[..., Any]:
    """`min` or `max` without a branch. As in Python, the first argument wins a tie or a NaN."""

    def call(*args: Any, **kwargs: Any) -> Any:
        scalar = next((x for x in args if type(x) is Scalar), None)
        if scalar is None or kwargs or len(args) < 2 or not all(map(is_number, args)):
            return original(*args, **kwargs)
        op, (best, *others) = scalar.tracer.op, map(scalar.operand, args)
        for other in others:
            best = op.Where(op.emit(op_type, other, best), other, best)
        return Scalar(scalar.tracer, best, is_int=all(isinstance(x, int) for x in args))

    return call


def _conversion(original: type, traced: Callable[[Scalar], Any]) -> type:
    """A replacement for `float` or `int` that takes a `Scalar`, and still works in `isinstance`."""
    convert = _unary(original, traced)
    methods = {
        "__call__": lambda _, *args, **kwargs: convert(*args, **kwargs),
        "__instancecheck__": lambda _, x: isinstance(x, original),
        "__subclasscheck__": lambda _, x: issubclass(x, original),
    }
    return type("Conversion", (type,), methods)(original.__name__, (original,), {})


def _power(a: Any, b: Any) -> Any:
    a, b = _as_number(a), _as_number(b)
    return a**b if Scalar in (type(a), type(b)) else math.pow(a, b)


_MATH: dict[str, Any] = {
    **{
        name: _unary(getattr(math, name), lambda x, name=name: x.apply(name.capitalize()))
        for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")
    },
    "pow": _power,
    "fabs": _unary(math.fabs, lambda x: x.apply("Abs")),
    "isnan": _unary(math.isnan, lambda x: not x == x),  # noqa: SIM201
    "isinf": _unary(math.isinf, lambda x: abs(x) == math.inf),
    "isfinite": _unary(math.isfinite, lambda x: abs(x) < math.inf),
}
_BUILTINS = {
    "min": _extreme(min, "Less"),
    "max": _extreme(max, "Greater"),
    "float": _conversion(float, lambda x: Scalar(x.tracer, x.value, is_positive=x.is_positive)),
    "int": _conversion(int, lambda x: x if x.is_int else math.trunc(x)),
}
_SUBSTITUTES = {
    id(math): types.SimpleNamespace(**vars(math) | _MATH),
    **{id(getattr(math, name)): x for name, x in _MATH.items()},
    **{id(getattr(builtins, name)): x for name, x in _BUILTINS.items()},
}
_lock = threading.RLock()


@contextlib.contextmanager
def patched_builtins(functions: Iterable[tuple[dict[str, Any], set[str]]]) -> Iterator[None]:
    """Replace `min`, `float`, `math.sqrt` and so on with versions that take a `Scalar`.

    `functions` has each function's globals, and the names that it reads. Python has no special
    method with which a class could return a traced value from these. On plain numbers the
    replacements act like the originals.
    """
    with _lock, contextlib.ExitStack() as undo:
        for namespace, names in functions:
            for name in names:
                if substitute := _SUBSTITUTES.get(
                    id(namespace.get(name, vars(builtins).get(name)))
                ):
                    if name in namespace:
                        undo.callback(namespace.__setitem__, name, namespace[name])
                    else:
                        undo.callback(namespace.pop, name)
                    namespace[name] = substitute
        yield
