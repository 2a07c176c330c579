"""The private PyTorch APIs that ortgrad depends on, and thin wrappers around them.

Each is looked up by its path, together with the features that need it or with a substitute.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import sympy
import torch

from ortgrad.private_names import Absent, Feature, absent, needed, optional

_tracer = functools.partial(needed, features=Feature.TRACER)
_dynamo = functools.partial(needed, features=Feature.DYNAMO)
_export = functools.partial(needed, features=Feature.EXPORT)
_step = functools.partial(needed, features=Feature.TRAIN_STEP)

if TYPE_CHECKING:
    from torch._ops import OpOverload, OpOverloadPacket
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    OpOverload, OpOverloadPacket = type(torch.ops.aten.add.Tensor), type(torch.ops.aten.add)
    FakeTensor = _tracer("torch._subclasses.fake_tensor.FakeTensor")
    TorchDispatchMode = _tracer("torch.utils._python_dispatch.TorchDispatchMode")
    pytree = _tracer("torch.utils._pytree")

__all__ = ["FakeTensor", "OpOverload", "OpOverloadPacket", "TorchDispatchMode", "pytree"]


class _Operators:
    """`torch.ops.aten`, with a placeholder for a private operator that this PyTorch lacks."""

    def __getattr__(self, name: str) -> Any:
        private = name.startswith("_") and not name.startswith("__")
        if private and not hasattr(torch.ops.aten, name):
            return absent(f"torch.ops.aten.{name}")
        return getattr(torch.ops.aten, name)


def _copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _add_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.add_(source)


def _assert_now(condition: torch.Tensor | bool, message: Any) -> None:
    if not condition:
        raise RuntimeError(message() if callable(message) else message)


def _nothing(*_: Any) -> None:
    return None


aten: Any = _Operators()

# Fast paths. Their substitutes are slower or hold memory for longer, but give the same results.
to_dlpack = optional("torch._C._to_dlpack", torch.utils.dlpack.to_dlpack)
from_dlpack = optional("torch._C._from_dlpack", torch.from_dlpack)
copy_all = optional("torch._foreach_copy_", _copy_each)
add_all = optional("torch._foreach_add_", _add_each)
assert_on_device = optional("torch._assert_async", _assert_now)
assert_in_graph = optional("torch._check", _assert_now)
keeps_graph = optional("torch._C._autograd._get_current_graph_task_keep_graph", lambda: True)
saved_tensor_hooks = functools.partial(
    optional("torch._C._autograd._top_saved_tensors_default_hooks", lambda _: True), False
)
_unsafe_view = optional("torch.ops.aten._unsafe_view", None)
untracked_view = _unsafe_view.default if _unsafe_view else lambda x, _: x.clone()
set_eval_frame = optional("torch._C._dynamo.eval_frame.set_eval_frame", _nothing)

forget_compiled = optional(
    "torch._dynamo.eval_frame.remove_from_cache", _nothing, "a dropped model leaves its guards"
)
files_that_dynamo_enters = optional(
    "torch._dynamo.trace_rules.get_legacy_mod_inlinelist",
    set,
    "more layers stay in PyTorch after a graph break in a loop",
)
files_that_dynamo_inlines = optional(
    "torch._dynamo.trace_rules.get_mod_inlinelist", set, "fake quantisation breaks the graph"
)
_active_ddp = optional(
    "torch.nn.parallel.DistributedDataParallel._get_active_ddp_module",
    _nothing,
    "all-reduce does not overlap the backward pass",
)
_metrics = optional(
    "torch._dynamo.utils.get_metrics_context", _nothing, "reports do not say why a graph recompiled"
)

decomposition_table = _tracer("torch._decomp.decomposition_table")
fake_kernels = _tracer("torch._subclasses.fake_impls.op_implementations_dict")
_FakeMode = _tracer("torch._subclasses.fake_tensor.FakeTensorMode")
real_tensors = _tracer("torch._subclasses.fake_tensor.unset_fake_temporarily")
_python_dispatcher = _tracer("torch._dispatch.python.enable_python_dispatcher")
_below_autograd = _tracer("torch._C._AutoDispatchBelowAutograd")
_elementwise_dtypes = _tracer("torch._prims_common.elementwise_dtypes")
_PROMOTION = _tracer("torch._prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND")
_forward_grad_enabled = _tracer("torch._C._is_fwd_grad_enabled")
_set_forward_grad = _tracer("torch.autograd.forward_ad._set_fwd_grad_enabled")
_Key = _tracer("torch._C.DispatchKey")
_has_kernel = _tracer("torch._C._dispatch_has_kernel_for_dispatch_key")
_excluding = _tracer("torch._C._SetExcludeDispatchKeyGuard")

# For library calls. If one is missing, the calls fail their trial, and standard operators run.
_library = functools.partial(needed, features=Feature(0))
borrowed_storage = _library("torch._C._construct_storage_from_data_pointer")
_NoDispatchModes = _library("torch._C._DisableTorchDispatch")
_NoFunctionModes = _library("torch._C.DisableTorchFunction")
_NoAutocast = _library("torch._C._DisableAutocast")
_conv_backend = optional("torch._C._select_conv_backend", _nothing)

HigherOrderOperator = _dynamo("torch._ops.HigherOrderOperator")
detect_fake_mode = _dynamo("torch._guards.detect_fake_mode")
_config = _dynamo("torch._dynamo.config")
_has_storage = _dynamo("torch._C._has_storage")
_set_hooks_tracing = _dynamo("torch._C._autograd._saved_tensors_hooks_set_tracing")
_set_strategy = optional("torch._C._dynamo.eval_frame.set_code_exec_strategy", None)
_Strategy = optional("torch._dynamo.types.FrameExecStrategy", None)
_SKIP = optional("torch._dynamo.types.FrameAction.SKIP", None)

ASSOCIATIVE_SCAN = optional("torch._higher_order_ops.associative_scan.associative_scan", None)
COND = optional("torch.ops.higher_order.cond", None)
ENTER_AUTOCAST: Callable[..., Any] = _dynamo("torch.amp.autocast_mode._enter_autocast")
EXIT_AUTOCAST: Callable[..., Any] = _dynamo("torch.amp.autocast_mode._exit_autocast")
SET_GRAD_ENABLED = _dynamo("torch._C._set_grad_enabled")

GRAPH_BREAKS = (
    _dynamo("torch._dynamo.exc.Unsupported"),
    _dynamo("torch._dynamo.exc.UserError"),
    _dynamo("torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode"),
    _dynamo("torch._dynamo.exc.InternalTorchDynamoError"),
    _dynamo("torch._dynamo.exc.UncapturedHigherOrderOpError"),
)
TOO_MANY_COMPILATIONS = _dynamo("torch._dynamo.exc.FailOnRecompileLimitHit")
TRACING_FAILED = _dynamo("torch._dynamo.exc.TorchRuntimeError")

set_versions = needed("torch._C._autograd._unsafe_set_version_counter", Feature.CHECK)

symbolic_tensor = _export("torch._refs.tensor")
_ShapeEnv = _export("torch.fx.experimental.symbolic_shapes.ShapeEnv")
_DYNAMIC = _export("torch.fx.experimental.symbolic_shapes.DimDynamic.DYNAMIC")
_ConstantSource = _export("torch._dynamo.source.ConstantSource")
_as_if_compiling = _export("torch._export.utils._compiling_state_context")
_shape_config = _export("torch.fx.experimental._config")

# Declare the private attributes that the functions below read, so that a missing one is reported.
_optimizer = torch.optim.Optimizer([torch.empty(0, device="cpu")], {})
_tracer("torch.Tensor._version")
_tracer("torch.UntypedStorage._cdata")
_tracer("torch._ops.OpOverload._schema", sample=aten.add.Tensor)
_tracer("torch._ops.OpOverload._can_decompose", sample=aten.add.Tensor)
_tracer("torch._ops.OpOverload._dispatch_cache", sample=aten.add.Tensor)
_tracer("torch._ops.OpOverload._op_dk", sample=aten.add.Tensor)
_tracer("torch._ops.OpOverload.py_kernels", sample=aten.add.Tensor)
_tracer("torch._subclasses.fake_tensor.FakeTensorMode.dispatch")
_dynamo("torch.Tensor._base")
_dynamo("torch.autograd.forward_ad._current_level")
_export("torch.fx.experimental._config.backed_size_oblivious")
_export("torch.nn.Module._get_backward_hooks")
_export("torch.nn.Module._get_backward_pre_hooks")
needed("torch.Tensor._backward_hooks", Feature.TRAIN_STEP | Feature.EXPORT)
needed("torch.Tensor._post_accumulate_grad_hooks", ~Feature.WRAPPER)
_step("torch.optim.optimizer._global_optimizer_pre_hooks")
_step("torch.optim.optimizer._global_optimizer_post_hooks")
_step("torch.optim.Optimizer._optimizer_step_pre_hooks", sample=_optimizer)
_step("torch.optim.Optimizer._optimizer_step_post_hooks", sample=_optimizer)


def _registries() -> tuple[str, ...]:
    """The names of a module's registries, found by filling them and not by their private names.

    Even a wrapper that cannot capture on this PyTorch must share them with its module.
    """
    probe = torch.nn.Module()
    probe.register_parameter("parameter", None)
    probe.register_buffer("buffer", None, persistent=False)
    probe.register_module("child", None)
    probe.register_load_state_dict_post_hook(_nothing)
    return tuple(k for k, value in vars(probe).items() if isinstance(value, dict | set) and value)


# Where a module keeps its parameters, buffers, children and the hooks that follow loading.
MODULE_REGISTRIES = _registries()
# The attribute that `Module.__call__` calls in place of the module, unless it is None.
COMPILED_CALL = "_compiled_call_impl"
# The private methods by which a parent moves and loads its children.
MODULE_METHODS = ("_apply", "_load_from_state_dict")


def _setting(name: str, value: Any, cost: str | None = None) -> dict[str, Any]:
    """A Dynamo setting, if it exists. One with no `cost` is required for correct results."""
    path = f"torch._dynamo.config.{name}"
    current = _dynamo(path) if cost is None else optional(path, absent(path), cost)
    return {} if isinstance(current, Absent) else {name: value}


_SETTINGS = {
    **_setting("allow_rnn", True, "recurrent layers may break the graph"),
    **_setting("trace_autograd_ops", True, "autograd.grad may break the graph"),
    **_setting("use_numpy_random_stream", True),  # Otherwise NumPy draws from PyTorch's generator.
    # Otherwise a hook that is added later never runs.
    **_setting("skip_nnmodule_hook_guards", False),
    **_setting("skip_fsdp_guards", False),
    **_setting("use_recursive_dict_tags_for_guards", False),
    # Before PyTorch 2.13, this shortcut misses that a parameter has been frozen.
    **_setting("skip_tensor_guards_with_matching_dict_tags", torch.__version__ >= "2.13"),
    **_setting("allow_unspec_int_on_nn_module", True, "a step counter recompiles at every call"),
    **_setting("recompile_limit", 64, "fewer signatures are compiled"),
    # This limit counts all the models of a class together.
    **_setting("accumulated_recompile_limit", 2**20, "fewer models of a class are compiled"),
    **_setting("suppress_errors", False),
    **_setting("record_runtime_overhead", False, "each call may be slower"),
    # Our partition cuts the graph for DDP itself, whatever the bucket's size.
    **_setting("optimize_ddp", False, "Dynamo may cut a graph for DDP too"),
}
_WHOLE = _setting("fail_on_recompile_limit_hit", True)
_LOGGING = _setting("ignore_logger_methods", None, "a logger's notice breaks the graph")


def dynamo_settings(whole: bool, ignored: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """Dynamo's settings for the wrapper. Calls of the `ignored` logger methods are skipped."""
    # A call captured in parts cannot restart, so at the recompile limit Dynamo only warns.
    limit = dict.fromkeys(_WHOLE, whole)
    quiet = {name: {*getattr(_config, name), *ignored} for name in _LOGGING}
    return _config.patch(_SETTINGS | limit | quiet)


def tensor_logger() -> logging.Logger:
    """The logger that Dynamo uses for its warnings about tensor methods."""
    return logging.getLogger("torch._dynamo.variables.tensor")


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the pass over its arguments that only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def never_capture(function: Callable[..., Any]) -> None:
    """Keep Dynamo out of a function and all that it calls, at no cost to the call."""
    if None not in (_set_strategy, _Strategy, _SKIP):
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
        return
    # The public API returns a new function, which must then replace the original.
    *path, name = function.__qualname__.split(".")
    owner = functools.reduce(getattr, path, sys.modules[function.__module__])
    disabled = torch.compiler.disable(function)
    is_static = isinstance(vars(owner)[name], staticmethod)
    setattr(owner, name, staticmethod(disabled) if is_static else disabled)


def capture_so_far() -> tuple[float, str]:
    """When Dynamo began the current compilation, and which failed guard caused it."""
    with contextlib.suppress(AttributeError):  # Only the report reads them.
        if (context := _metrics()).in_progress():
            return context._start_time_ns / 1e9, context._metrics.get("recompile_reason") or ""
    return time.time(), ""


def schema(func: OpOverload) -> torch.FunctionSchema:
    return func._schema


def versions(tensors: list[torch.Tensor]) -> list[int]:
    """How often each tensor has been edited in place."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:  # Inference tensors keep no count.
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def accumulation_hooks(tensor: torch.Tensor) -> dict[Any, Any]:
    """The hooks that run when the tensor's `grad` has been written."""
    hooks = tensor._post_accumulate_grad_hooks
    return {} if hooks is None else hooks


@contextlib.contextmanager
def recording_saved(record: Callable[[torch.Tensor], object]) -> Iterator[None]:
    """Call `record` with each tensor that autograd saves, even while Dynamo is capturing."""
    was_tracing = _set_hooks_tracing(False)
    try:
        with (
            torch.autograd.graph.saved_tensors_hooks(record, lambda x: x),
            _python_dispatcher(),
        ):
            yield
    finally:
        _set_hooks_tracing(was_tracing)


@contextlib.contextmanager
def around_fake_kernels(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Route each call on fake tensors through `wrapper(original, mode, func, args, kwargs)`."""
    original = _FakeMode.dispatch

    def dispatch(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return wrapper(
            lambda: original(mode, func, types, args, kwargs), mode, func, args, kwargs or {}
        )

    _FakeMode.dispatch = dispatch
    try:
        yield
    finally:
        _FakeMode.dispatch = original


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def expression(scalar: Any) -> sympy.Basic:
    """A number, SymInt, SymFloat or SymBool in terms of the captured graph's symbols."""
    return scalar.node.expr if hasattr(scalar, "node") else sympy.sympify(scalar)


def size_hint(size: Any) -> int:
    """A size's value in the call that was captured. Unlike `int`, it adds no guard."""
    hint = size if isinstance(size, int) else size.node.hint
    return 2 if hint is None else int(hint)


def original_expression(size: Any) -> sympy.Basic:
    """The size's expression as created, before Dynamo replaced any of its symbols."""
    return size.node._expr


def is_unbacked(size: Any) -> bool:
    """Whether the size depends on data, and not only on the shapes of the graph's inputs."""
    if not isinstance(size, torch.SymInt):
        return False
    return any(map(size.node.shape_env.is_unbacked_symint, original_expression(size).free_symbols))


def common_dtype(*operands: Any) -> torch.dtype:
    return _elementwise_dtypes(*operands, type_promotion_kind=_PROMOTION.DEFAULT)[1]


def is_composite(func: OpOverload) -> bool:
    """Whether PyTorch defines the operator, and so its derivative, by other operators."""
    return func._can_decompose()


def stock_decomposition(func: OpOverload) -> Callable[..., Any]:
    """PyTorch's decomposition, or a function that returns NotImplemented if there is none."""
    # This runs during import, which must succeed even if PyTorch has no such table.
    table = decomposition_table if isinstance(decomposition_table, dict) else {}
    return table.get(func, lambda *_, **__: NotImplemented)


def forget_dispatch(func: OpOverload) -> None:
    func._dispatch_cache.clear()


@contextlib.contextmanager
def composite_for_fakes(func: OpOverload, definition: Callable[..., Any]) -> Iterator[None]:
    """Use `definition` for a composite operator whenever its first operand is fake."""
    key = _Key.CompositeImplicitAutograd
    original = func.py_kernels.get(key)

    def define(*args: Any, **kwargs: Any) -> Any:
        if isinstance(args[0], FakeTensor):
            return definition(*args, **kwargs)
        return original(*args, **kwargs) if original else func._op_dk(key, *args, **kwargs)

    func.py_kernels[key] = define
    forget_dispatch(func)
    try:
        yield
    finally:
        del func.py_kernels[key]
        func.py_kernels.update({key: original} if original else {})
        forget_dispatch(func)


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it is one of vmap's wrappers, which have no data of their own."""
    return not _has_storage(tensor) and tensor.layout == torch.strided


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def inside_custom_function() -> bool:
    """Whether the caller is the forward of a `torch.autograd.Function`."""
    return not _forward_grad_enabled() and not torch.is_inference_mode_enabled()


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Let a dispatch mode see composite operators whole, with symbolic sizes."""
    with _set_forward_grad(True), _python_dispatcher(), _below_autograd():
        yield


def autocast_inside(func: OpOverload, device_type: str) -> contextlib.AbstractContextManager[Any]:
    """Turn autocast back on for the parts of a composite that has no autocast rule of its own."""
    key = _Key.AutocastCUDA if device_type == "cuda" else _Key.AutocastCPU
    return _excluding(key, _has_kernel(func.name(), key))


def call_from_mode(func: OpOverload, args: Any, kwargs: Any) -> Any:
    """Call an operator from a dispatch mode, which would ignore its lazy conj and neg views."""
    with _excluding(_Key.Conjugate, False), _excluding(_Key.Negative, False):
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Send operators straight to their kernels, bypassing autocast and every mode."""
    with _NoDispatchModes(), _NoFunctionModes(), _NoAutocast():
        yield


def convolution_backend(*arguments: Any) -> str:
    """The name of the backend that `aten.convolution` picks for these arguments, or ""."""
    return getattr(_conv_backend(*arguments), "name", "")


def ddp_bucket_bytes() -> float:
    """The size of the gradient buckets of the DistributedDataParallel that is calling, if any."""
    active = _active_ddp()
    return active.bucket_bytes_cap if active is not None else float("inf")


@contextlib.contextmanager
def exporting() -> Iterator[Any]:
    """A fresh fake mode, whose symbolic sizes are not assumed to be over 1."""
    with _shape_config.patch(backed_size_oblivious=True), _as_if_compiling():
        shapes = _ShapeEnv(
            specialize_zero_one=False, duck_shape=False, assume_static_by_default=True
        )
        yield _FakeMode(shape_env=shapes, allow_non_fake_inputs=True)


def fake_mode() -> Any:
    """A new fake mode for static sizes. Unlike under `exporting`, code takes its eager paths."""
    return _FakeMode(allow_non_fake_inputs=True)


def new_size(shapes: Any, hint: int) -> torch.SymInt:
    """A symbolic size of 1 or more."""
    source = _ConstantSource(f"size{len(shapes.var_to_range)}")
    expr = shapes.create_symbol(hint, source, _DYNAMIC)
    return shapes.create_symintnode(expr, hint=hint, source=source)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._get_backward_pre_hooks() or any(module._get_backward_hooks()))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    shared = sys.modules[torch.optim.Optimizer.__module__]
    attributes = vars(optimizer)  # A wrapping optimizer may have skipped `Optimizer.__init__`.
    instance_hooks = attributes.get("_optimizer_step_pre_hooks") or attributes.get(
        "_optimizer_step_post_hooks"
    )
    return bool(
        instance_hooks or shared._global_optimizer_pre_hooks or shared._global_optimizer_post_hooks
    )


def has_replaced_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the instance overrides `step`. A scheduler's wrapper does not count."""
    step = vars(optimizer).get("step")
    if step is None or hasattr(step, "_wrapped_by_lr_sched"):
        return False
    return step != type(optimizer).step.__get__(optimizer)  # Accelerate assigns the original.


def optimizer_attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """`defaults`, and the attributes that neither the base class nor a scheduler has set."""
    return {name: x for name, x in vars(optimizer).items() if name not in _BOOKKEEPING}


_BOOKKEEPING = {*vars(_optimizer), "step", "_opt_called"} - {"defaults"}


def blank_optimizer(kind: type[torch.optim.Optimizer]) -> Any:
    """An instance with no hooks, state or groups, made without its class's `__init__`."""
    blank = object.__new__(kind)
    vars(blank).update(vars(torch.optim.Optimizer([torch.empty(0, device="cpu")], {})))
    return blank


def tell_schedulers_of_step(optimizer: Any) -> None:
    optimizer._opt_called = True


_HANDLER = "torch._dynamo.variables.higher_order_ops.CheckpointHigherOrderVariable"
_Checkpoint = optional(_HANDLER, None)
_trace_checkpoint = optional(f"{_HANDLER}._call_function", None)
_trace_body = optional(f"{_HANDLER}.create_wrapped_node", None)
_lift = optional(
    "torch._dynamo.output_graph.SubgraphTracer.maybe_lift_tracked_freevar_to_input", None
)
_break_graph = optional("torch._dynamo.exc.unimplemented", None)
_Skipped = optional("torch._dynamo.variables.functions.SkipFunctionVariable", None)
_Function = optional("torch._dynamo.variables.functions.UserFunctionVariable", None)
_reorder_cache = optional(
    "torch._C._dynamo.eval_frame._set_lru_cache",
    _nothing,
    "a checkpoint around the wrapper may fail after a change of shape",
)
# After this call Dynamo tries its graphs in a fixed order, so a repeated call hits the same graph.
keep_cache_order = functools.partial(_reorder_cache, False)


class CheckpointCall:
    """A call of `torch.utils.checkpoint.checkpoint` that Dynamo is tracing."""

    def __init__(self, operator: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        self._operator, self._tx, self._args, self.kwargs = operator, tx, args, kwargs

    def wrap_function(self, wrap: Callable[[Any, Any], Any]) -> None:
        """Trace `wrap(tx, function)` in place of the function."""
        self._args = [wrap(self._tx, self._args[0]), *self._args[1:]]

    def constant(self, keyword: str) -> Any:
        return self.kwargs[keyword].guard_as_python_constant()

    def tensors(self) -> list[torch.fx.Node]:
        """The tensors among the function's positional arguments."""
        return [self._node(arg.as_proxy()) for arg in self._args[1:] if arg.is_tensor()]

    def _node(self, proxy: Any) -> torch.fx.Node:
        tracer = self._tx.output.current_tracer
        return (_lift(tracer, proxy) if tracer.parent else proxy).node

    def separate_arguments(self) -> None:
        """Clone the arguments' variables, or one that is returned would then mean the result."""
        function, *args = self._args
        clones = {
            id(x): x.realize().clone(source=None, mutation_type=None) for x in args if x.is_tensor()
        }
        self._args = [function, *(clones.get(id(x), x) for x in args)]

    def trace(self) -> tuple[Any, torch.fx.Node]:
        """Add the call to the graph. Its node takes the body, and then the body's operands."""
        kwargs = {name: value for name, value in self.kwargs.items() if name != "context_fn"}
        result = _trace_checkpoint(self._operator, self._tx, self._args, kwargs)
        nodes = reversed(self._tx.output.graph.nodes)
        return result, next(node for node in nodes if node.target is self._operator.value)

    def trace_body(self) -> list[torch.fx.Node]:
        """Trace the body without adding the call. Return the arguments that its node would have."""
        function, *args = self._args
        traced = _trace_body(self._operator, self._tx, function, args, {}, "a checkpoint")
        return list(map(self._node, traced[0]))

    def body(self, node: torch.fx.Node) -> torch.fx.Graph | None:
        return getattr(self._tx.output.nn_modules.get(node.target), "graph", None)

    def is_flat(self, result: Any) -> bool:
        """Whether `autograd.Function` would see every tensor in the result, and keep its type."""
        items = result.items if result.python_type() is tuple else [result]
        return all(item.is_tensor() or item.python_type() in _SCALARS for item in items)

    def refuse(self, reason: str) -> None:
        """Break the graph. PyTorch then runs the checkpoint, and all inside it, uncompiled."""
        _break_graph(gb_type=reason, context="", explanation=reason, hints=[])


_SCALARS = (type(None), bool, int, float, str, torch.SymInt)


def capture_checkpoints(capture: Callable[[CheckpointCall], Any]) -> None:
    """Have `capture` trace each checkpoint in a graph for ortgrad. Other backends see no change.

    The patch is permanent, since `torch.compile` calls a backend only after it has traced.
    """

    def trace(operator: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if not _is_ours(tx.output.compiler_fn):
            return _trace_checkpoint(operator, tx, args, kwargs)
        return capture(CheckpointCall(operator, tx, args, kwargs))

    if None not in (_trace_checkpoint, _trace_body, _lift, _break_graph):
        _Checkpoint._call_function = trace


def trace_instead(skipped: Callable[..., Any], substitute: Callable[..., Any]) -> None:
    """In a graph for ortgrad, have Dynamo trace `substitute` where it would break the graph."""
    original: Any = getattr(_Skipped, "call_function", None)

    def call(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if variable.value is skipped and _is_ours(tx.output.compiler_fn):
            return _Function(substitute).call_function(tx, args, kwargs)
        return original(variable, tx, args, kwargs)

    if original and _Function:
        _Skipped.call_function = call


def _is_ours(backend: Any) -> bool:
    for name in ("_torchdynamo_orig_backend", "compiler_fn"):
        if inner := getattr(backend, name, None):
            return _is_ours(inner)
    return getattr(backend, "__module__", "").startswith("ortgrad.module.")
