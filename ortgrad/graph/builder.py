"""`Builder`, the `op` with which gradient templates, translations and passes emit nodes."""

from __future__ import annotations

import difflib
import functools
import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType, Graph, Node, Value

from ortgrad.errors import OrtgradError, Source
from ortgrad.graph import inference, notes
from ortgrad.graph.sizes import Size, Symbolic, dim_of, evaluate, product
from ortgrad.graph.values import DOMAIN, OPSET, Dim, dims, dtype, rank, symbolic_value
from ortgrad.graph.walk import copy_node, fresh_name


@functools.cache
def schema(op_type: str, version: int, domain: str = "") -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def type_names(op_type: str, version: int, count: int, kind: str = "inputs") -> tuple[str, ...]:
    """The type parameter (such as "T") of each input or output of a standard operator."""
    formal = [p.type_str for p in getattr(schema(op_type, version), kind)]
    return tuple(formal[min(i, len(formal) - 1)] for i in range(count))


class Builder:
    """Adds nodes to a graph, and infers their types and shapes as it goes.

    `op.Mul(x, 2)` emits a standard operator. Inputs are positional and attributes are keywords.
    A Python number or list becomes a constant. If the operator requires it to match another input,
    it takes that input's type. `_outputs=` sets the number of results, and `_domain=` the domain.
    """

    def __init__(self, graph: Graph, parent: Builder | None = None) -> None:
        self.graph = graph
        self.opset: int = parent.opset if parent else max(graph.opset_imports.get("", 0), OPSET)
        self.source: Source | None = parent.source if parent else None
        self.cursor: Node | None = None  # New nodes go after this node, or at the end if None.
        self.active: Container[Value] = ()  # The values whose gradients the sweep needs.
        self._parent = parent
        self._subgraphs = weakref.WeakSet[Builder]()
        self._constants: dict[tuple[Any, ...], Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(f"the builder has no method {op_type!r}")
        return functools.partial(self.emit, op_type)

    def wants(self, value: Value | None) -> bool:
        """Whether the sweep needs the gradient of this input."""
        return value in self.active

    def emit(
        self, op_type: str, *inputs: Any, _domain: str = "", _outputs: int = 1, **attributes: Any
    ) -> Any:
        node = self.node(op_type, inputs, attributes, _domain, _outputs)
        inference.infer(node)
        return node.outputs[0] if _outputs == 1 else tuple(node.outputs)

    def node(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: dict[str, Any],
        domain: str = "",
        outputs: int = 1,
    ) -> Node:
        """Add a node, without inferring the types and shapes of its outputs."""
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        name = fresh_name(op_type)
        node = Node(
            domain,
            op_type,
            self._inputs(op_type, domain, inputs),
            [self._attribute(op_type, domain, *a) for a in attributes.items() if a[1] is not None],
            outputs=[Value(name=f"{name}:{i}") for i in range(outputs)],
            version=self.graph.opset_imports.get(domain, 1) if domain else self.opset,
            name=name,
        )
        notes.SOURCE.set(node, self.source)
        self.place(node)
        return node

    def copy(self, nodes: Iterable[Node], mapping: dict[Value, Value]) -> list[Node]:
        """Copy nodes here, replacing their operands by `mapping`, and add their outputs to it."""
        return [self.place(copy_node(node, mapping)) for node in nodes]

    def subgraph(self, inputs: Sequence[Value] = ()) -> Builder:
        """A builder for the body of an If, Loop or Scan. End it with `finish`."""
        graph = Graph(inputs, (), nodes=(), name=fresh_name("body"))
        notes.INFERRED.set(graph, True)
        self._subgraphs.add(inner := Builder(graph, self))
        return inner

    def scope_of(self, operands: Sequence[Any]) -> Builder:
        """The builder of the innermost subgraph that holds one of the operands, or this one."""
        for inner in self._subgraphs:
            innermost = inner.scope_of(operands)
            if any(isinstance(x, Value) and x.graph is innermost.graph for x in operands):
                return innermost
        return self

    def finish(self, *outputs: Value) -> Graph:
        """Set a subgraph's outputs. One that is repeated or not computed here gets an Identity."""
        for value in outputs:
            local = value.producer() is not None and value.graph is self.graph
            usable = local and not value.is_graph_output()
            self.graph.outputs.append(value if usable else self.Identity(value))
        return self.graph

    def const(self, data: Any, dtype: DataType | None = None) -> Value:
        with np.errstate(over="ignore"):
            array = np.array(data, dtype=None if dtype is None else dtype.numpy())
        if dtype is None and not isinstance(data, np.ndarray | np.generic) and array.dtype == float:
            array = array.astype(np.float32 if array.size else np.int64)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            data = ir.tensor(array)
            name = fresh_name("constant")
            value = Value(name=name, type=ir.TensorType(data.dtype), shape=ir.Shape(array.shape))
            value.const_value = data
            attribute = ir.AttrTensor("value", data)
            node = Node("", "Constant", (), [attribute], outputs=[value], name=name)
            node.version = self.opset
            if len(self.graph):  # A constant goes first, so that it precedes every later use.
                self.graph.insert_before(self.graph[0], node)
            else:
                self.graph.append(node)
            self._constants[key] = value
        return self._constants[key]

    def value(self, data: Any, dtype: DataType | None = None) -> Value:
        """Convert a number, a size or a list of sizes to a value."""
        if isinstance(data, Value):
            return data
        if isinstance(data, Symbolic):
            result = self.Squeeze(data.value, [0])
            notes.SYMBOLIC_VALUE.set(result, [data.dim])
        elif isinstance(data, list | tuple) and any(isinstance(s, Symbolic) for s in data):
            parts = [s.value if isinstance(s, Symbolic) else [s] for s in data]
            result = parts[0] if len(parts) == 1 else self.Concat(*parts, axis=0)
        else:
            return self.const(data, dtype)
        return self.cast(result, dtype or DataType.INT64)

    def cast(self, x: Value, dtype: DataType) -> Value:
        return x if x.dtype == dtype else self.Cast(x, to=dtype)

    def cast_like(self, x: Any, like: Value) -> Value:
        """Convert a value or a number to the element type of `like`."""
        if like.dtype is None:
            return self.CastLike(self.value(x, DataType.DOUBLE), like)
        return self.cast(self.value(x, like.dtype), like.dtype)

    def size(self, x: Value, axis: int) -> Size:
        """The length of one axis: an int where it is static."""
        if x.shape is None:
            return Symbolic(self, self.Gather(self.Shape(x), [axis]))
        length = self.resolve(dims(x)[axis])
        if length is not None:
            return length
        axis %= rank(x)
        return Symbolic(self, self.Shape(x, start=axis, end=axis + 1))

    def resolve(self, dim: Dim) -> Size | None:
        """Convert a dimension to a size, or to None if the graph's size inputs cannot give it."""
        return dim if isinstance(dim, int) else evaluate(inference.expression(dim), self.symbols)

    def sizes(self, x: Value) -> list[Size]:
        return [self.size(x, axis) for axis in range(rank(x))]

    def numel(self, x: Value) -> Size:
        return product(self.sizes(x))

    def shape(self, x: Value) -> Value:
        """The shape of `x` as a tensor. If possible it does not read `x`, so `x` is not saved."""
        if x.shape is not None and (x.shape.is_static() or self.symbols):
            return self.value(self.sizes(x), DataType.INT64)
        return self.Shape(x)

    @functools.cached_property
    def symbols(self) -> dict[str, Symbolic]:
        """The sizes that the graph takes as inputs, by name."""
        if self._parent is not None:
            return {name: Symbolic(self, s.value) for name, s in self._parent.symbols.items()}
        named = ((symbolic_value(value), value) for value in self.graph.inputs)
        return {str(sizes[0]): Symbolic(self, value) for sizes, value in named if sizes}

    def like(self, value: Value, other: Value) -> Value:
        """Record that `value` has the shape of `other`, where inference cannot tell."""
        if other.shape is not None and not (value.shape is not None and value.shape.is_static()):
            value.shape = other.shape
        return value

    def reshape(self, x: Value, sizes: Sequence[Size]) -> Value:
        """Reshape to sizes given in full: 0 means 0, and there is no -1."""
        shape = ir.Shape([dim_of(size) for size in sizes])
        if x.shape is not None and x.shape.dims == shape.dims:
            return x
        result = self.Reshape(x, list(sizes), allowzero=1)
        result.shape = shape
        return result

    def reshape_like(self, x: Value, like: Value) -> Value:
        if x.shape is not None and x.shape == like.shape:
            return x
        return self.like(self.Reshape(x, self.shape(like), allowzero=1), like)

    def expand_like(self, x: Value, like: Value) -> Value:
        if x.shape is not None and x.shape == like.shape:
            return x
        return self.like(self.Expand(x, self.shape(like)), like)

    def full(self, sizes: Sequence[Size] | Value, fill: Any, dtype: DataType) -> Value:
        element = ir.tensor(np.full([1], fill, dtype.numpy()))
        return self.ConstantOfShape(self.value(sizes, DataType.INT64), value=element)

    def zeros_like(self, x: Value) -> Value:
        return self.like(self.full(self.shape(x), 0, dtype(x)), x)

    def arange(self, size: Size) -> Value:
        result = self.Range(0, size, 1)
        result.shape = ir.Shape([dim_of(size)])
        return result

    def place(self, node: Node) -> Node:
        if self.cursor is None:
            self.graph.append(node)
        else:
            self.graph.insert_after(self.cursor, node)
            self.cursor = node
        return node

    def _inputs(self, op_type: str, domain: str, operands: list[Any]) -> list[Value | None]:
        if not domain and schema(op_type, self.opset) is None:
            known = {entry.name for entry in onnx.defs.get_all_schemas()}
            near = difflib.get_close_matches(op_type, known, 1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise OrtgradError(f"ONNX opset {self.opset} has no operator {op_type}.{hint}")
        if all(item is None or isinstance(item, Value) for item in operands):
            return operands
        if (
            domain
        ):  # There is no schema: lists are integers, and numbers take the first input's type.
            names = ["I" if isinstance(item, list | tuple) else "T" for item in operands]
        else:
            names = list(type_names(op_type, self.opset, len(operands)))
            if op_type == "Pow":
                names[1] = names[0]
        pairs = list(zip(names, operands, strict=True))
        typed_by = {name: item for name, item in reversed(pairs) if isinstance(item, Value)}
        return list(itertools.starmap(functools.partial(self._input, typed_by), pairs))

    def _input(self, typed_by: dict[str, Value], name: str, item: Any) -> Value | None:
        if item is None or isinstance(item, Value):
            return item
        return self.cast_like(item, typed_by[name]) if name in typed_by else self.value(item)

    def _attribute(self, op_type: str, domain: str, name: str, value: Any) -> ir.Attr:
        if isinstance(value, ir.Attr):
            return value
        kind = ir.AttributeType.INTS if isinstance(value, list | tuple) and not value else None
        if domain != DOMAIN and (formal := schema(op_type, self.opset, domain)):
            if name not in formal.attributes:
                known = ", ".join(sorted(formal.attributes)) or "none"
                raise OrtgradError(f"{op_type} has no attribute {name!r}. It has: {known}.")
            kind = ir.AttributeType(formal.attributes[name].type.value)  # type: ignore[attr-defined]
        if kind == ir.AttributeType.FLOAT:
            value = float(value)
        elif isinstance(value, bool | np.integer | DataType):
            value = int(value)
        elif isinstance(value, np.ndarray):
            value = ir.tensor(value)
        return ir.convenience.convert_attribute(name, value, kind)
