"""Turning PyTorch calls into ONNX nodes as they run on fake tensors."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir import Value

import ortgrad.capture.translations  # noqa: F401
from ortgrad import torch_internals as internals
from ortgrad.capture import complexes, memory
from ortgrad.capture.autocast import PACKED, RECURRENT, UPSAMPLING
from ortgrad.capture.memory import Memory, Step, View
from ortgrad.capture.scalar_overflow import refuse_overflow
from ortgrad.capture.symbolic import DTYPES, Layout, onnx_dtype
from ortgrad.capture.translator import (
    DECOMPOSITIONS,
    Translator,
    aten,
    has_translation,
    overloads,
)
from ortgrad.capture.work import work_of
from ortgrad.errors import UnsupportedError
from ortgrad.graph.arithmetic import building
from ortgrad.graph.functions import as_tuple
from ortgrad.graph.values import describe, is_float
from ortgrad.ops.routing import stop_gradient
from ortgrad.torch_internals import FakeTensor, OpOverload, pytree, schema

_RESULT_KEYWORDS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_FUNCTIONAL = {
    aten.normal_.default: aten.normal_functional.default,
    aten.bernoulli_.float: aten.bernoulli.p,
}
_SIZE_QUERIES = ("aten::sym_", "aten::is_contig", "aten::size")
SHARED_EDIT = "it edits a tensor that shares memory with another input"


class Tracer(internals.TorchDispatchMode):
    """A dispatch mode that decomposes or translates each ATen operator."""

    def __init__(self) -> None:
        super().__init__()
        self.op = Translator()
        self.autocast: tuple[str, ...] = ()  # The device types on which autocast is on.
        self.memories: list[Memory] = []  # The memory of each input tensor.
        self.work = 0  # The arithmetic translated so far, as `work_of` counts it.
        self._views: dict[int, tuple[torch.Tensor, View]] = {}
        self._needs_grad: set[Memory] = set()  # Conservative: some may not need a gradient.
        self._shared: set[Memory] = set()  # Inputs that share their storage with another input.
        # If the last operator was a factory function: the id of its result, and its source.
        self._factory_result: Any = None

    def add_input(self, fake: torch.Tensor, *, requires_grad: bool, shared: bool) -> None:
        layout = Layout.of(fake)
        block = Memory(self.op.input("input", layout), layout, input=len(self.memories))
        self.memories.append(block)
        self._bind(fake, View(block, (), block.value, 0))
        self._needs_grad.update([block] * requires_grad)
        self._shared.update([block] * shared)

    def view(self, tensor: torch.Tensor) -> View:
        if id(tensor) not in self._views:
            raise UnsupportedError("it uses a tensor that was made outside PyTorch's dispatcher")
        return self._views[id(tensor)][1]

    def value(self, tensor: torch.Tensor) -> Value:
        """The tensor's current value in the graph."""
        return self._read(self.view(tensor))

    def adopt(self, value: Value, like: torch.Tensor, sources: list[torch.Tensor]) -> torch.Tensor:
        """Return a fake tensor for a value computed from `sources` outside the dispatcher."""
        fake = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        value.shape = ir.Shape(self.op.dims_of(Layout.of(fake)))
        tracked = any(self._is_tracked(self.view(x)) for x in sources)
        self._create(fake, value, needs_grad=torch.is_grad_enabled() and tracked)
        return fake

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or func.name().startswith(_SIZE_QUERIES):
            return func(*args, **kwargs)
        # Factories such as `torch.zeros` detach their own result. That must not stop gradients.
        if func is aten.detach.default and self._factory_result == (id(args[0]), self.op.source):
            self._factory_result, result = None, func(*args)
            self._bind(result, self.view(args[0]))
            return result
        result = self._dispatch(func, args, kwargs)
        has_factory_options = any(
            argument.name == "pin_memory" for argument in schema(func).arguments
        )
        is_factory = has_factory_options or func is aten.lift_fresh.default
        fresh = is_factory and not any(self._is_tracked(self.view(x)) for x in _tensors(result))
        self._factory_result = (id(result), self.op.source) if fresh else None
        return result

    def _dispatch(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        """Try our decomposition, a translation, PyTorch's composite, then a functional form."""
        if internals.inside_custom_function():
            raise UnsupportedError("it calls a custom autograd.Function")
        if func is aten.lift_fresh.default:
            return self._constant(args[0])
        refuse_overflow(func, args, kwargs)
        if func is aten.as_strided.default:
            self._check_offset(*args, **kwargs)
        is_real = not complexes.any_complex((args, kwargs))
        decompositions = DECOMPOSITIONS if is_real else complexes.DECOMPOSITIONS
        if func in decompositions:
            with self:
                result = decompositions[func](*args, **kwargs)
            if result is not NotImplemented:
                return self._with_eager_layout(func, args, kwargs, result)
        if has_translation(func) and (is_real or complexes.translates(func)):
            return self._view(func, args, kwargs) if func.is_view else self._run(func, args, kwargs)
        if any(a.is_out for a in schema(func).arguments) and (functional := _without_out(func)):
            return self._with_out(func, functional, args, kwargs)
        if func.namespace == "aten" and internals.is_composite(func):
            return self._decompose(func, args, kwargs)
        if functional := _functional(func):
            return self._in_place(func, functional, args, kwargs)
        kind = "" if is_real else " for complex numbers"
        raise UnsupportedError(f"{func} has no translation to ONNX{kind}")

    def _check_offset(
        self, x: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None
    ) -> None:
        if storage_offset is not None and self.view(x).memory.input is not None:
            raise UnsupportedError("where an input starts in its storage may change between calls")

    def _with_eager_layout(self, func: OpOverload, args: Any, kwargs: Any, parts: Any) -> Any:
        """Copy a decomposition's results to new memory, with the operator's types and strides."""
        if func.is_view or schema(func).is_mutable or internals.is_composite(func):
            return parts
        result = func(*args, **kwargs)
        for fake, part in zip(_tensors(result), _tensors(parts), strict=True):
            view, layout = self.view(part), Layout.of(fake)
            value = self._check_result(func, self.op.Identity(self._read(view)), layout)
            recording = torch.is_grad_enabled()
            self._create(fake, value, needs_grad=recording and self._is_tracked(view))
        return result

    def _decompose(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        with self, self._autocast_inside(func):
            return func.decompose(*args, **kwargs)

    def _autocast_inside(self, func: OpOverload) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for kind in self.autocast:
            stack.enter_context(internals.autocast_inside(func, kind))
        return stack

    def _run(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        """Translate an operator that is not a view."""
        views = {id(t): self.view(t) for t in _tensors((args, kwargs))}
        values = {self._read(view): view for view in views.values()}
        # Under autocast, the operators that these call decide their result types.
        if self.autocast and func in (*RECURRENT, *PACKED, *UPSAMPLING):
            with self._autocast_inside(func):
                result = func.decompose(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        fakes = _tensors(result)
        layouts = [Layout.of(fake) for fake in fakes]
        reads_data = not func.name().startswith("aten::new_") and "_like" not in func.name()
        self.op.tracked = {self._read(view) for view in views.values() if self._is_tracked(view)}
        tracked = bool(self.op.tracked)
        self.op.needs_grad = needs_grad = torch.is_grad_enabled() and reads_data and tracked
        outputs = self._translate(func, args, kwargs, layouts)
        self.work += work_of(func, args, result)
        for fake, value in zip(fakes, outputs, strict=True):
            self._create(fake, value, needs_grad=needs_grad)
        while self.op.updates:
            target, new = self.op.updates.pop(0)
            self._write(values[target], self.op.cast_like(new, target), tracked=False)
        return result

    def _view(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        base = self.view(args[0])
        result = func(*args, **kwargs)
        fakes = _tensors(result)
        layouts = [Layout.of(fake) for fake in fakes]
        detaches = func is aten.detach.default or not torch.is_grad_enabled()
        outputs = self._translate(func, args, kwargs, layouts)
        for index, (fake, value) in enumerate(zip(fakes, outputs, strict=True)):
            position = index if isinstance(result, list | tuple) else None
            step = Step(func, tuple(args[1:]), kwargs, layouts, position, detaches)
            value = stop_gradient(self.op, value) if detaches and is_float(value) else value
            self._bind(fake, View(base.memory, (*base.steps, step), value, base.memory.edits))
        return result

    def _in_place(self, func: OpOverload, functional: OpOverload, args: Any, kwargs: Any) -> Any:
        target, view = args[0], self.view(args[0])
        # The dispatcher leaves out defaults, which the functional operator may not share.
        omitted = (a for a in schema(func).arguments[len(args) :] if not a.kwarg_only)
        with self:
            result = functional(*args, *(a.default_value for a in omitted), **kwargs)
        if torch.Tag.inplace_view in func.tags:
            if view.memory.input is not None and not view.steps:
                raise UnsupportedError(f"{func} changes the shape of an input in place")
            func(*args, **kwargs)
            self._bind(target, self.view(result))
            return target
        return self._overwrite(func, target, result)

    def _with_out(self, func: OpOverload, functional: OpOverload, args: Any, kwargs: Any) -> Any:
        """Translate a call with `out=` as the functional operator, followed by a write."""
        rest = dict(kwargs)
        targets = [rest.pop(a.name) for a in schema(func).arguments if a.is_out]
        if any(a.name == "dtype" and a.kwarg_only for a in schema(functional).arguments):
            rest["dtype"] = rest.get("dtype") or targets[0].dtype
        with self:
            results = as_tuple(functional(*args, **rest))
        for target, result in zip(targets, results, strict=True):
            if target.shape != result.shape:
                raise UnsupportedError(f"{func} resizes the tensor given as out=")
            self._overwrite(func, target, result)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _overwrite(self, func: OpOverload, target: torch.Tensor, result: torch.Tensor) -> Any:
        view = self.view(target)
        if target.is_complex() != result.is_complex():
            raise UnsupportedError(f"{func} writes {result.dtype} to a tensor of {target.dtype}")
        tracked = torch.is_grad_enabled() and self._is_tracked(self.view(result))
        if tracked and any(step.detaches for step in view.steps):
            raise UnsupportedError(f"{func} gives a detached tensor a gradient of its own")
        self._write(view, self.op.cast_like(self._read(self.view(result)), view.value), tracked)
        return target

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        """Translate the result of `torch.tensor(data)` as a constant."""
        fake = aten.lift_fresh.default(tensor)
        layout, real = Layout.of(fake), getattr(tensor, "constant", tensor)
        if real is None:
            raise UnsupportedError("it makes a tensor from numbers that are not known yet")
        with internals.real_tensors():
            value = self.op.const(complexes.as_pairs(real).tolist(), onnx_dtype(layout.dtype))
        value = self.op.reshape(value, [*layout.shape, *[2] * layout.paired])
        self._bind(fake, View(Memory(value, layout), (), value, 0))
        return fake

    def _translate(
        self, func: OpOverload, args: Sequence[Any], kwargs: Any, results: list[Layout]
    ) -> list[Value]:
        op, formal = self.op, schema(func).arguments
        named = {a.name: a.default_value for a in formal[len(args) :]} | kwargs
        positional = [*args, *(named[a.name] for a in formal[len(args) :] if not a.kwarg_only)]
        keywords = {a.name: named[a.name] for a in formal if a.kwarg_only}
        keywords = {name: x for name, x in keywords.items() if name not in _RESULT_KEYWORDS}
        varying = torch.Tag.pointwise in func.tags or func.overloadpacket is aten.scalar_tensor
        converted = pytree.tree_map(lambda x: self._convert(x, varying), (positional, keywords))
        op.results, op.arguments = results, positional
        translate = complexes.translation_of(func, results)
        with building(op):
            outputs = as_tuple(translate(op, *converted[0], **converted[1]))
        return [self._check_result(func, *pair) for pair in zip(outputs, results, strict=True)]

    def _convert(self, argument: Any, varying: bool) -> Any:
        """An argument as a translation takes it. If `varying`, a SymFloat becomes an input."""
        if isinstance(argument, torch.Tensor):
            return self._read(self.view(argument))
        if isinstance(argument, torch.SymInt):
            return self.op.size_of(argument)
        if isinstance(argument, torch.SymFloat):  # `float` adds a guard on the value.
            return self.op.number(argument) if varying else float(argument)
        if isinstance(argument, torch.SymBool):
            return bool(argument)
        return argument

    def _check_result(self, func: OpOverload, value: Value, layout: Layout) -> Value:
        """Check a translation's result against PyTorch's, and give it PyTorch's shape and type."""
        expected = ir.Shape(self.op.dims_of(layout))
        if value.shape is not None and (
            len(value.shape) != len(expected)
            or any(
                isinstance(a, int) and isinstance(b, int) and a != b
                for a, b in zip(value.shape, expected, strict=True)
            )
        ):
            raise UnsupportedError(f"{func} translates to {describe(value)}, not to {expected}")
        value.shape = expected
        return self.op.cast(value, onnx_dtype(layout.dtype))

    def _apply_view(self, step: Step, value: Value) -> Value:
        """Translate one view operator again, on another value."""
        outer = self.op.results, self.op.arguments
        dtype = next(t for t in DTYPES if onnx_dtype(t) == value.dtype)
        layouts = [dataclasses.replace(layout, dtype=dtype) for layout in step.results]
        outputs = self._translate(step.func, (value, *step.args), step.kwargs, layouts)
        self.op.results, self.op.arguments = outer
        return outputs[step.index or 0]

    def _read(self, view: View) -> Value:
        return memory.read(self.op, view, self._apply_view)

    def _write(self, view: View, new: Value, tracked: bool) -> None:
        if view.memory in self._shared:
            raise UnsupportedError(SHARED_EDIT)
        memory.write(self.op, view, new, self._apply_view, tracked=tracked)
        self._needs_grad.update([view.memory] * tracked)

    def _is_tracked(self, view: View) -> bool:
        """Whether autograd may track the view."""
        return view.memory in self._needs_grad and not any(step.detaches for step in view.steps)

    def _create(self, fake: torch.Tensor, value: Value, *, needs_grad: bool) -> None:
        """Give a fake tensor a memory of its own that holds `value`."""
        if is_float(value) and not torch.is_grad_enabled():
            value = stop_gradient(self.op, value)
        block = Memory(value, Layout.of(fake))
        self._bind(fake, View(block, (), value, 0))
        self._needs_grad.update([block] * (needs_grad and is_float(value)))

    def _bind(self, fake: torch.Tensor, view: View) -> None:
        self._views[id(fake)] = fake, view  # Holding the tensor keeps its id unique.


def _tensors(tree: Any) -> list[FakeTensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, FakeTensor)]


def _functional(func: OpOverload) -> OpOverload | None:
    """The operator that returns what an in-place one writes to its first argument."""
    name = func.overloadpacket.__name__
    if func in _FUNCTIONAL or func.namespace != "aten" or not name.endswith("_"):
        return _FUNCTIONAL.get(func)
    packet = getattr(aten, name[:-1], None)
    candidates = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    takes_tensor = (c for c in candidates if str(schema(c).arguments[0].type) == "Tensor")
    return next((c for c in takes_tensor if _signature(c)[1:] == _signature(func)[1:]), None)


def _without_out(func: OpOverload) -> OpOverload | None:
    """The overload that returns what this one writes to `out=`."""
    candidates = overloads([func.overloadpacket])
    return next((c for c in candidates if _signature(c) == _signature(func)), None)


def _signature(func: OpOverload) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in schema(func).arguments if not a.is_out]
