"""Tracing a module's Python on fake tensors without Dynamo, for export to a file.

Whatever a file cannot hold, such as a hook or a branch on data, raises an error that names it.
"""

from __future__ import annotations

import contextlib
import inspect
import linecache
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from onnx_ir import Node, Value
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ortgrad import torch_internals as internals
from ortgrad.autodiff.registry import differentiable_inputs
from ortgrad.capture.memory import Memory, View
from ortgrad.capture.modes import Modes
from ortgrad.capture.nodes import user_line
from ortgrad.capture.symbolic import SYMBOLIC, Layout
from ortgrad.capture.tracer import Tracer
from ortgrad.capture.translator import DECOMPOSITIONS, aten
from ortgrad.errors import OrtgradError, Source, UnsupportedError
from ortgrad.graph.values import is_float, produced_by
from ortgrad.names import listed
from ortgrad.torch_internals import FakeTensor, OpOverload, pytree

WRAPPER_REMEDY = "No file can hold that, but ORTModule can run it."
_READS_DATA = "it hands a tensor's values to Python"
_REFUSED = {
    "register_hook": "a hook is Python code",
    "register_post_accumulate_grad_hook": "a hook is Python code",
    "backward": "it calls autograd inside forward",
    "grad": "it calls autograd inside forward",
    "grad_fn": "it looks at autograd's graph",
    "detach_": "it detaches a tensor in place",
    "data=": "it replaces a tensor's memory",
    **dict.fromkeys(("numpy", "__array__", "tolist", "data_ptr", "__dlpack__"), _READS_DATA),
}


class Recorder(Tracer):
    """A tracer that also takes real tensors. Each becomes a graph input at its first use."""

    def __init__(self) -> None:
        super().__init__()
        self.lifted: dict[int, tuple[Tensor, Tensor]] = {}  # By id: a real tensor and its fake.
        self.starts: dict[Memory, Value] = {}  # The graph's input for each input's memory.
        self.touched: set[Memory] = set()  # The memories that have been read.
        self.guard_sources: list[Source | None] = []  # The call that added each guard on sizes.
        self.refusal: UnsupportedError | None = None
        self._paused = False
        # A stack of the kinds of PyTorch code that are running. None means that guards count.
        self._kernels: list[str | None] = []
        self._bypassed: set[Memory] = set()  # The memories reached through `.data`.
        # The producers and consumers of values that were then edited through `.data`.
        self._overwritten: list[tuple[Node, Source | None]] = []

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def add_placeholder(self, like: Tensor, sizes: list[Any], *, requires_grad: bool) -> Tensor:
        """Add an input of these sizes to the graph, and return its fake tensor."""
        _refuse_complex(like)
        with self.paused():
            fake = torch.empty(sizes, dtype=like.dtype, device=like.device)
        self.add_input(fake, requires_grad=requires_grad, shared=False)
        self.starts[self.memories[-1]] = self.memories[-1].value
        return fake

    def lift(self, tensor: Tensor, *, requires_grad: bool = False) -> Tensor:
        """Return the fake for a real tensor, which becomes an input at its first use."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self.lifted:
            if torch.nn.parameter.is_lazy(tensor):
                raise OrtgradError("The module has lazy parameters. Call it once, to make them.")
            if type(tensor) not in (Tensor, torch.nn.Parameter):
                raise UnsupportedError(f"it takes a {type(tensor).__name__}")
            wanted = requires_grad or tensor.requires_grad
            fake = self.add_placeholder(tensor, list(tensor.shape), requires_grad=wanted)
            self.lifted[id(tensor)] = tensor, fake
        return self.lifted[id(tensor)][1]

    def value(self, tensor: Tensor) -> Value:
        _refuse_complex(tensor)
        return self._read(self.view(self.lift(tensor)))

    def mark(self, tensor: Tensor) -> Value:
        """Return a differentiable value that every later use of the tensor goes through."""
        view = self.view(self.lift(tensor))
        view.value = self.op.Identity(self._read(view))
        if not view.steps:
            view.memory.value = view.value
        self._needs_grad.add(view.memory)
        return view.value

    def call(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Trace one call of PyTorch's Python API."""
        if name in _REFUSED:
            raise UnsupportedError(_REFUSED[name])
        args, kwargs = pytree.tree_map_only(Tensor, self.lift, (args, kwargs))
        if name.startswith("requires_grad") or name == "retain_grad":
            return self._autograd_flag(name, *args, **kwargs)
        if name == "data":
            self._bypassed.add(self.view(args[0]).memory)
            return args[0].detach()
        if name in ("tensor", "as_tensor") and any(
            isinstance(leaf, SYMBOLIC) for leaf in pytree.tree_leaves(args)
        ):
            return internals.symbolic_tensor(*args, **kwargs)
        self.autocast = tuple(kind for kind, enabled, _ in Modes.current().autocast if enabled)
        # A norm checks that it has more than one element, and the file must keep that guard.
        with self._inside(None if name.endswith("_norm") else "other"):
            return func(*args, **kwargs)

    def _autograd_flag(self, name: str, tensor: Tensor, requires_grad: bool = True) -> Any:
        """Read or set `requires_grad`. Tracing runs below autograd, so we track it ourselves."""
        view = self.view(tensor)
        tracked = self._is_tracked(view)
        if name == "requires_grad":
            return tracked
        if tracked and not requires_grad:
            raise UnsupportedError("it stops a tensor from requiring a gradient")
        self._needs_grad.update([view.memory] * (requires_grad and not view.steps))
        return tensor if name == "requires_grad_" else None

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._paused:
            return func(*args, **kwargs or {})
        if func is aten._local_scalar_dense.default:
            raise UnsupportedError(_READS_DATA)
        if func is not aten.lift_fresh.default:
            args, kwargs = pytree.tree_map_only(Tensor, self.lift, (args, kwargs))
        if func.overloadpacket in (aten.squeeze, aten.squeeze_):
            self._guard_rank(*args)
        if func is aten.max_pool1d.default:
            with self:
                return _max_pool1d(*args, **kwargs or {})
        kernel = "convolution" if func is aten.convolution.default else "other"
        with self._inside(None if func in DECOMPOSITIONS else kernel):
            return super().__torch_dispatch__(func, types, args, kwargs)

    def filter_guards(self, shapes: Any) -> None:
        """Suppress the guards that PyTorch adds only to choose strides or kernels.

        Otherwise nearly every file would refuse a batch of one.
        """
        evaluate = shapes.evaluate_sym_node

        def filtered(node: Any, *args: Any, **kwargs: Any) -> Any:
            unequal = isinstance(node.expr, sympy.Ne if node.hint else sympy.Eq)
            kernel = self._kernels[-1] if self._kernels else None
            suppress = kernel == "convolution" or (kernel and unequal)
            with shapes.suppress_guards() if suppress else contextlib.nullcontext():
                result = evaluate(node, *args, **kwargs)
            self.guard_sources += [self.op.source] * (len(shapes.guards) - len(self.guard_sources))
            return result

        shapes.evaluate_sym_node = filtered

    @contextlib.contextmanager
    def _inside(self, kernel: str | None) -> Iterator[None]:
        self._kernels.append(kernel)
        try:
            yield
        finally:
            self._kernels.pop()

    @property
    def is_busy(self) -> bool:
        return self._paused or bool(self._kernels)

    def _guard_rank(self, x: Tensor, axes: int | list[int] | None = None) -> None:
        """Guard on whether each squeezed size is 1, since that decides the result's rank."""
        for axis in range(x.dim()) if axes is None else listed(axes):
            with self._inside(None):
                bool(x.dim() and x.shape[axis] == 1)

    def _translate(self, *args: Any, **kwargs: Any) -> list[Value]:
        with self._inside(None):
            return super()._translate(*args, **kwargs)

    def _read(self, view: View) -> Value:
        self.touched.add(view.memory)
        return super()._read(view)

    def _write(self, view: View, new: Value, tracked: bool) -> None:
        if view.memory in self._bypassed:
            old = view.memory.value
            producer = None if produced_by(old, "StraightThrough") else old.producer()
            self._overwritten += [(n, self.op.source) for n in (*old.consumers(), producer) if n]
        super()._write(view, new, tracked)

    def check_edits(self, outputs: list[Value]) -> None:
        """Refuse an edit through `.data` that would change eager's gradients of the outputs."""
        live = set(outputs)
        for node in reversed(self.op.graph):
            if not live.isdisjoint(node.outputs):
                live.update(filter(is_float, differentiable_inputs(node)))
        for node, where in self._overwritten:
            if differentiable_inputs(node) and not live.isdisjoint(node.outputs):
                reason = "it edits, through `.data`, a tensor that autograd has used"
                raise UnsupportedError(reason, where, WRAPPER_REMEDY)


def _refuse_complex(tensor: Tensor) -> None:
    if Layout.of(tensor).paired:
        remedy = "Keep it as `torch.view_as_real` gives it, and make it complex inside forward."
        raise UnsupportedError("its arguments, weights and results must be real", None, remedy)


def _max_pool1d(
    x: Tensor, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), *ceil: bool
) -> Tensor:
    """`max_pool1d` as a 2-D pool, since PyTorch's 1-D shape rule specializes the length."""
    settings = [1, *size], [1, *(stride or size)], [0, *padding], [1, *dilation]
    return torch.max_pool2d(x.unsqueeze(-2), *settings, *ceil).squeeze(-2)


class RecordingMode(TorchFunctionMode):
    """Passes each PyTorch call in the module's code to the recorder, with its source line."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name = self.recorder, getattr(func, "__name__", str(func))
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "") + "=" * (name == "__set__")
        if recorder.is_busy:  # The tracer made this call, not the user.
            return func(*args, **kwargs or {})
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
        if name == "__bool__" and frames[1].f_code.co_name == "_detect_is_causal_mask":
            return False  # For nn.Transformer this is only a hint: it then applies the mask.
        if name == "grad_fn" and frames[1].f_globals["__name__"] == "torch.utils.checkpoint":
            return None  # `checkpoint` then simply calls its function.
        lines = (f'File "{frame.f_code.co_filename}", line {frame.f_lineno}' for frame in frames)
        recorder.op.source = where = Source(name, user_line("\n".join(reversed(list(lines)))))
        try:
            if internals.inside_custom_function():
                owner = _custom_function(frames)
                # PyTorch 2.11's `checkpoint` saves its inputs with it.
                if owner == "_NoopSaveInputs":
                    with recorder.paused():
                        return func(*args, **kwargs or {})
                where = where._replace(operator=f"the autograd.Function {owner}".rstrip())
                raise UnsupportedError("its backward is Python code", where)
            return recorder.call(name, func, args, kwargs or {})
        except UnsupportedError as error:
            # Remember the error: the module might catch it, and take a path that eager does not.
            refusal = UnsupportedError(
                error.reason, error.source or where, error.remedy or WRAPPER_REMEDY
            )
            recorder.refusal = recorder.refusal or refusal
            raise refusal from None


def _custom_function(frames: list[Any]) -> str:
    """The name of the innermost autograd.Function whose forward is running."""
    owners, names = [torch.autograd.Function], {}
    for owner in owners:
        owners += owner.__subclasses__()
        if "forward" in vars(owner):
            names[getattr(inspect.unwrap(owner.forward), "__code__", None)] = owner.__name__
    running = [names[frame.f_code] for frame in frames if frame.f_code in names]
    # If forward returns its input, PyTorch takes a view of it after forward has ended. Then only
    # the calling line has the name.
    lines = "".join(linecache.getline(f.f_code.co_filename, f.f_lineno) for f in frames[1:3])
    return next(iter(running + re.findall(r"([A-Z]\w*)\.apply\(", lines)), "")
