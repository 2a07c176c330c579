"""The builder that translations use, and the registries of translations and decompositions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import onnx_ir as ir
import sympy
import torch
from onnx_ir import DataType, Value

from ortgrad import torch_internals as internals
from ortgrad.capture.symbolic import Call, Layout, Operand, onnx_dtype
from ortgrad.errors import UnsupportedError
from ortgrad.graph import notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.inference import symbol, to_dim
from ortgrad.graph.sizes import Size, Symbolic
from ortgrad.graph.values import HALF, OPSET, Dim, tensor
from ortgrad.graph.walk import fresh_name
from ortgrad.torch_internals import OpOverload, OpOverloadPacket, common_dtype, expression, schema

aten = internals.aten
F = TypeVar("F", bound=Callable[..., Any])

TRANSLATIONS: dict[OpOverload, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}
_FOREIGN: dict[str, Callable[..., Any]] = {}


def translation(*operators: OpOverload | OpOverloadPacket) -> Callable[[F], F]:
    """Register `translate(op, *args, **kwargs)`, which emits an ATen operator as ONNX nodes.

    It gets every argument of the schema, with tensors as values and symbolic ints as sizes, except
    keywords that only describe the result: those are in `op.result`. Both the values and the
    gradient of what it emits must match PyTorch's. A packet means all of its functional overloads.
    """
    return registrar(TRANSLATIONS, operators)


def decomposition(*operators: OpOverload | OpOverloadPacket) -> Callable[[F], F]:
    """Register a function that computes an ATen operator with other PyTorch operators.

    It is tried before a translation, and may return NotImplemented to leave a call to the
    translation.
    """
    return registrar(DECOMPOSITIONS, operators)


def foreign(*schemas: str) -> Callable[[F], F]:
    """Register a translation for another library's operator, which need not be installed.

    The whole schema must match, so if a release changes the arguments, PyTorch runs the operator.
    """
    return registrar(_FOREIGN, schemas)


def has_translation(func: OpOverload) -> bool:
    if func.namespace != "aten" and (translate := _FOREIGN.get(str(schema(func)))):
        TRANSLATIONS[func] = translate
    return func in TRANSLATIONS


def registrar(table: dict[Any, Any], operators: Sequence[Any]) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(overloads(operators), function))
        return function

    return register


def overloads(operators: Sequence[OpOverload | OpOverloadPacket]) -> Iterator[OpOverload]:
    for entry in operators:
        if isinstance(entry, OpOverloadPacket):
            members = (getattr(entry, name) for name in entry.overloads())
            yield from (func for func in members if not schema(func).is_mutable)
        else:
            yield entry


class Translator(Builder):
    """A builder that knows which PyTorch call it is translating, and PyTorch's symbols."""

    def __init__(self) -> None:
        super().__init__(ir.Graph((), (), nodes=(), opset_imports={"": OPSET}, name="forward"))
        self.symbols = {}
        self._inputs_of_graph = self.graph.inputs
        self.results: list[Layout] = []  # What the call being translated returns in PyTorch.
        self.arguments: Sequence[Any] = ()  # That call's positional arguments, unconverted.
        self.needs_grad = False  # Whether that call's result may require a gradient.
        self.tracked: set[Value] = set()  # That call's arguments that may require a gradient.
        # Results that user code may compute only to see whether an error is raised.
        self.may_raise: list[Value] = []
        self.updates: list[tuple[Value, Value]] = []  # Pending writes: see `update`.
        # The graph's random inputs, and the call that draws each.
        self.draws: dict[Value, Call] = {}
        self.draw_devices: list[torch.device] = []
        self.operands: Sequence[Any] = ()  # The example values of the piece's operands.
        self.scalars: dict[sympy.Basic, Value] = {}  # The inputs that hold symbolic numbers.

    @property
    def result(self) -> Layout:
        return self.results[0]

    @property
    def result_dtype(self) -> DataType:
        return onnx_dtype(self.result.dtype)

    @property
    def result_sizes(self) -> list[Size]:
        return [self.size_of(size) for size in self.result.shape]

    def promote(self, *operands: Any) -> list[Any]:
        """Cast tensors and numbers to the result's type, or to float32 for half precision."""
        return self._convert(operands, self.result_dtype)

    def unify(self, *operands: Any) -> list[Any]:
        """Cast the call's leading arguments to their common type, as a comparison does."""
        common = common_dtype(*self.arguments[: len(operands)])
        return [self.cast(self.value(x, onnx_dtype(common)), onnx_dtype(common)) for x in operands]

    def _convert(self, operands: Sequence[Any], dtype: DataType) -> list[Any]:
        dtype = DataType.FLOAT if dtype in HALF else dtype
        return [None if x is None else self.cast(self.value(x, dtype), dtype) for x in operands]

    def update(self, argument: Value, new: Value) -> None:
        """Overwrite one of the call's tensors, outside autograd."""
        self.updates.append((argument, new))

    def draw(self, call: Call, layout: Layout) -> Value:
        """Add an input of random numbers, which `call` draws in PyTorch before each run."""
        value = self.input("random", layout)
        self.draws[value] = call
        self.draw_devices.append(layout.device)
        return value

    def generator(self, generator: torch.Generator | None) -> Operand | None:
        """The placeholder that a draw uses for a call's `generator=` argument."""
        if generator is None:
            return None
        seed = generator.initial_seed()
        for position, operand in enumerate(self.operands):
            if type(operand) is torch.Generator and operand.initial_seed() == seed:
                return Operand(position)
        raise UnsupportedError("it draws from a generator of its own")

    def input(self, stem: str, layout: Layout) -> Value:
        value = tensor(fresh_name(stem), onnx_dtype(layout.dtype), self.dims_of(layout))
        self._inputs_of_graph.append(value)
        return value

    @contextlib.contextmanager
    def inside_subgraph(self) -> Iterator[None]:
        """Emit into a new subgraph with no inputs. End it with `finish`, inside the block."""
        outer = self.graph, self._constants
        self.graph, self._constants = self.subgraph().graph, {}
        try:
            yield
        finally:
            self.graph, self._constants = outer

    def dims_of(self, layout: Layout) -> list[Dim]:
        shape = (*layout.shape, 2) if layout.paired else layout.shape
        return [size if isinstance(size, int) else self._dim(size) for size in shape]

    def size_of(self, size: int | torch.SymInt) -> Size:
        resolved = size if isinstance(size, int) else self.resolve(self._dim(size))
        assert resolved is not None
        return resolved

    def number(self, scalar: torch.SymFloat | torch.SymBool) -> Value:
        """The graph's input for a Python number that changes from call to call."""
        dtype = DataType.DOUBLE if isinstance(scalar, torch.SymFloat) else DataType.BOOL
        return self._scalar(expression(scalar), dtype, [])

    def _dim(self, size: torch.SymInt) -> Dim:
        return to_dim(self._polynomial(expression(size)))

    def _polynomial(self, expr: sympy.Expr) -> sympy.Expr:
        """Keep sums and products in the graph. Any other expression becomes a new size input."""
        if expr.is_Integer:
            return expr
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return self._polynomial(expr.base) ** expr.exp
        if (expr.is_Add or expr.is_Mul) and all(term.is_integer for term in expr.args):
            return expr.func(*map(self._polynomial, expr.args))
        if expr not in self.scalars:
            name = f"size{len(self.symbols)}"
            value = self._scalar(expr, DataType.INT64, [1])
            notes.SYMBOLIC_VALUE.set(value, [to_dim(symbol(name))])
            self.symbols[name] = Symbolic(self, value)
        return symbol(str(Symbolic(self, self.scalars[expr]).dim))

    def _scalar(self, expr: sympy.Basic, dtype: DataType, shape: list[Dim]) -> Value:
        if expr not in self.scalars:
            self.scalars[expr] = tensor(fresh_name("scalar"), dtype, shape)
            self._inputs_of_graph.append(self.scalars[expr])
        return self.scalars[expr]
