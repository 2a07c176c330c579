"""Tracing a whole module into one graph, and turning that graph into a standalone ONNX model."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx_ir as ir
import sympy
import torch
from onnx_ir import DataType, Value
from torch import Tensor, nn

from ortgrad import private_names
from ortgrad import torch_internals as internals
from ortgrad.capture import python_random
from ortgrad.capture.modes import restored
from ortgrad.capture.patches import patches
from ortgrad.capture.recorder import WRAPPER_REMEDY, Recorder, RecordingMode
from ortgrad.capture.snapshot import Snapshot
from ortgrad.capture.symbolic import onnx_dtype
from ortgrad.errors import OrtgradError, Source, UnsupportedError
from ortgrad.export.from_torch.random_draws import draw
from ortgrad.export.from_torch.signatures import bind, named_inputs
from ortgrad.export.from_torch.symbolic_sizes import compute_size
from ortgrad.export.onnx_model import finishing
from ortgrad.graph import notes, walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.checks import require
from ortgrad.graph.values import IR_VERSION, dtype
from ortgrad.names import unknown
from ortgrad.passes.split import remove_markers
from ortgrad.targets import portable
from ortgrad.torch_internals import pytree

DynamicAxes = Mapping[str, Mapping[int, str] | Iterable[int]]


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """The module's parameters and buffers. A tensor with several names appears under the first."""
    found = {id(t): (name, t) for name, t in reversed([*module.named_buffers()])}
    return dict([*module.named_parameters(), *reversed(found.values())])


def as_onnx(tensor: Tensor) -> ir.Tensor:
    data = tensor.detach().cpu().contiguous()
    kind = onnx_dtype(data.dtype)
    raw = data.view(torch.int16) if data.dtype == torch.bfloat16 else data
    return ir.Tensor(raw.numpy().view(kind.numpy()), kind)


class Trace:
    """One module's graph. Inside `recording`, `call` runs the module and `output` adds results."""

    def __init__(self, module: nn.Module, args: Any, dynamic_axes: DynamicAxes | None) -> None:
        private_names.require(private_names.Feature.EXPORT, "the exporter")
        self.module, self._call = module, bind(module, args)
        self.examples, self.weights = named_inputs(self._call), weights_of(module)
        self._axes = _labelled(dynamic_axes or {}, self.examples)
        self.recorder = Recorder()
        self.graph = self.recorder.op.graph
        self.inputs: dict[str, Value] = {}  # The batch's inputs come first, then the weights.
        self._fakes: dict[str, Tensor] = {}
        self._symbols: dict[str, sympy.Symbol] = {}
        self._conditions: list[sympy.Basic] = []
        if clash := self.examples.keys() & self.weights.keys():
            raise OrtgradError(f"{min(clash)!r} names both an argument and a weight. Rename one.")

    @contextlib.contextmanager
    def recording(self, wanted: Iterable[str]) -> Iterator[None]:
        """Record operators in this block. `wanted` names the tensors that need a gradient."""
        _refuse_hooks(self.module, self.examples | self.weights)
        recorder, wanted = self.recorder, set(wanted)
        with contextlib.ExitStack() as stack:
            # Tracing may leave fake tensors in the module's attributes.
            stack.callback(Snapshot(self.module, tensor_data=False).restore)
            stack.enter_context(restored())
            stack.enter_context(torch.inference_mode(False))
            fake_mode = stack.enter_context(internals.exporting())
            stack.enter_context(fake_mode)
            stack.enter_context(patches)
            stack.enter_context(internals.below_autograd())
            torch.set_grad_enabled(True)
            recorder.filter_guards(fake_mode.shape_env)
            sizes = self._sizes(fake_mode.shape_env)
            for name, x in self.examples.items():
                shape = [sizes.get(self._axes.get((name, i)), n) for i, n in enumerate(x.shape)]
                self._fakes[name] = recorder.add_placeholder(x, shape, requires_grad=name in wanted)
            for name, weight in self.weights.items():
                self._fakes[name] = recorder.lift(weight, requires_grad=name in wanted)
            for name, fake in self._fakes.items():
                self.inputs[name] = recorder.value(fake)
                self.inputs[name].name = name
            yield
            self._conditions = self._assumptions(fake_mode.shape_env)
        recorder.check_edits(list(self.graph.outputs))

    def call(self) -> Any:
        recorder = self.recorder
        fakes = (self._fakes[name] for name in self.examples)
        arguments = pytree.tree_map_only(Tensor, lambda _: next(fakes), dict(self._call.arguments))
        call = inspect.BoundArguments(self._call.signature, arguments)
        try:
            with (
                python_random.watched(self.module, arguments) as drew,
                recorder,
                RecordingMode(recorder),
            ):
                result = self.module(*call.args, **call.kwargs)
        except UnsupportedError as error:
            error.source = error.source or recorder.op.source
            raise
        if recorder.refusal:
            raise recorder.refusal
        if drew():
            reason = "it draws from Python's or NumPy's generator, and a file would keep one draw"
            raise UnsupportedError(reason, Source(type(self.module).__name__), "Draw with PyTorch.")
        return result

    def output(self, name: str, value: Value) -> Value:
        if name in self.inputs or any(other.name == name for other in self.graph.outputs):
            raise OrtgradError(f"The name {name!r} would stand for two values. Rename one.")
        result = self.recorder.op.Identity(value)
        result.name = name
        self.graph.outputs.append(result)
        return result

    def constants(self) -> dict[Value, Tensor]:
        """The tensors that the module reads, though they are neither arguments nor weights."""
        known = set(map(id, self.weights.values()))
        lifted = (pair for key, pair in self.recorder.lifted.items() if key not in known)
        return {self._first_value(fake): real for real, fake in lifted}

    def _first_value(self, fake: Tensor) -> Value:
        return self.recorder.starts[self.recorder.view(fake).memory]

    def model(self, embedded: Iterable[str]) -> ir.Model:
        """Finish the graph as a model. The weights in `embedded` become initializers."""
        graph = self.graph
        declared = {v.name: self._declared(v.shape) for v in (*graph.inputs, *graph.outputs)}
        remove_markers(graph)
        portable.FromModule(self._compute_inputs).lower(graph)
        initializers = self.constants() | {
            self.inputs[name]: self.weights[name] for name in embedded
        }
        for number, (value, tensor) in enumerate(initializers.items()):
            graph.inputs.remove(value)
            if value.uses():
                value.name = value.name if value.name in self.weights else f"constant/{number}"
                value.const_value = as_onnx(tensor)
                graph.register_initializer(value)
        graph.name = type(self.module).__name__
        model = ir.Model(graph, ir_version=IR_VERSION, producer_name="ortgrad")
        finishing.finalize(model, declared)
        return model

    def _sizes(self, shapes: Any) -> dict[str | None, Any]:
        """A symbolic size for each label. A hint of 1 would look like a broadcast, so use 2."""
        sizes: dict[str | None, Any] = {}
        for label, size in self._example_sizes().items():
            sizes[label] = internals.new_size(shapes, max(size, 2))
            self._symbols[label] = internals.expression(sizes[label])
        return sizes

    def _example_sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for (name, axis), label in self._axes.items():
            size = self.examples[name].shape[axis]
            if sizes.setdefault(label, size) != size:
                raise OrtgradError(
                    f"The axes named {label!r} have sizes {sizes[label]} and {size}."
                )
        return sizes

    def _assumptions(self, shapes: Any) -> list[sympy.Basic]:
        """The conditions on the sizes that the traced code relied on."""
        for label, symbol in self._symbols.items():
            if shapes.replace(symbol).is_number:
                asked = zip(shapes.guards, self.recorder.guard_sources, strict=False)
                where = [None, *(who for guard, who in asked if guard.expr.has(symbol))][-1]
                reason = f"the module fixes the size of the axis {label!r}"
                raise UnsupportedError(reason, where, "Leave it out of `dynamic_axes`.")
        example = {self._symbols[label]: size for label, size in self._example_sizes().items()}
        conditions = list(dict.fromkeys(guard.expr for guard in shapes.guards))
        for condition in conditions:
            if condition.subs(example) == sympy.false:
                raise UnsupportedError(
                    f"With dynamic axes the file needs {self._in_words(condition)}",
                    remedy="Give a larger example.",
                )
        return conditions

    def _in_words(self, expr: sympy.Basic) -> str:
        labels = {symbol: sympy.Symbol(label) for label, symbol in self._symbols.items()}
        with sympy.evaluate(False):
            expr = expr.xreplace(labels)
        return f"{expr.lhs} {expr.rel_op} {expr.rhs}" if expr.is_Relational else str(expr)

    def _declared(self, shape: ir.Shape | None) -> ir.Shape | None:
        """A shape in terms of the user's labels."""
        labels = {symbol: label for label, symbol in self._symbols.items()}
        scalars = self.recorder.op.scalars.items()
        known = {
            symbolic[0]: labels.get(e)
            for e, v in scalars
            if (symbolic := notes.SYMBOLIC_VALUE.of(v))
        }
        return shape and ir.Shape([d if isinstance(d, int) else known.get(d) for d in shape])

    def _compute_inputs(self, graph: ir.Graph) -> None:
        """Replace the inputs for sizes and random draws, which PyTorch would feed, with nodes."""
        op, translator = Builder(graph), self.recorder.op
        sizes: dict[sympy.Symbol, Value] = {}
        checks: dict[str, Value] = {}
        for (name, axis), label in self._axes.items():
            size = op.Shape(self.inputs[name], start=axis, end=axis + 1)
            notes.SYMBOLIC_VALUE.set(size, None)
            if (first := sizes.setdefault(self._symbols[label], size)) is not size:
                checks[f"{name}.shape[{axis}] == {label}"] = op.Equal(size, first)
        checks |= {self._in_words(expr): compute_size(op, expr, sizes) for expr in self._conditions}

        def number(x: Any, kind: DataType) -> Value:
            if not isinstance(x, sympy.Basic):
                return op.const(x, kind)
            return op.reshape(op.cast(compute_size(op, x, sizes), kind), [])

        for value, call in translator.draws.items():
            if value.uses():
                value.replace_all_uses_with(draw(op, call, value, number))
            graph.inputs.remove(value)
        for expr, value in translator.scalars.items():
            if value.uses():
                computed = op.cast(compute_size(op, expr, sizes), dtype(value))
                value.replace_all_uses_with(op.reshape(computed, [1] * len(value.shape or ())))
            graph.inputs.remove(value)
        _enforce(op, checks)
        graph.sort()
        walk.prune(graph)


def _enforce(op: Builder, checks: Mapping[str, Value]) -> None:
    """Make a run fail if its sizes break one of the trace's assumptions."""
    position = next(i for i, y in enumerate(op.graph.outputs) if y.dtype != DataType.BOOL)
    for text, holds in checks.items():
        old = op.graph.outputs[position]
        op.graph.outputs[position] = new = require(op, old, holds, text)
        new.name, old.name = old.name, walk.fresh_name("unchecked")


def _labelled(dynamic_axes: DynamicAxes, examples: dict[str, Tensor]) -> dict[tuple[str, int], str]:
    labels = {}
    for name, axes in dynamic_axes.items():
        if name not in examples:
            raise unknown("dynamic_axes", name, examples, "tensor argument")
        rank = examples[name].dim()
        for axis in axes:
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise OrtgradError(f"`dynamic_axes` has axis {axis!r} of {name!r}, of rank {rank}.")
            label = axes[axis] if isinstance(axes, Mapping) else f"{name}_{axis % rank}"
            labels[name, axis % rank] = str(label)
    return labels


def _refuse_hooks(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    hooked = [name for name, tensor in tensors.items() if internals.has_gradient_hooks(tensor)]
    layers = module.named_modules()
    hooked += [n or type(m).__name__ for n, m in layers if internals.has_backward_hooks(m)]
    if hooked:
        where = Source(f"the backward hook on {hooked[0]!r}")
        raise UnsupportedError("it is Python code", where, WRAPPER_REMEDY)
