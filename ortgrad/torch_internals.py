"""The private PyTorch APIs that ortgrad depends on. No other file touches one."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
import torch._dynamo.exc
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._export.utils import _compiling_state_context
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch._subclasses.fake_impls import op_implementations_dict
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "FakeTensor",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "decomposition_table",
    "detect_fake_mode",
    "pytree",
]

_Key = torch._C.DispatchKey

to_dlpack = torch._C._to_dlpack
from_dlpack = torch._C._from_dlpack
copy_all = torch._foreach_copy_
set_versions = torch._C._autograd._unsafe_set_version_counter
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
real_tensors = unset_fake_temporarily
set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
untracked_view = torch.ops.aten._unsafe_view.default

dynamo_config: Any = torch._dynamo.config
forget_compiled = torch._dynamo.eval_frame.remove_from_cache
fake_kernels = op_implementations_dict
files_that_dynamo_enters = torch._dynamo.trace_rules.get_legacy_mod_inlinelist

ENTER_AUTOCAST, EXIT_AUTOCAST = _enter_autocast, _exit_autocast
SET_GRAD_ENABLED = torch._C._set_grad_enabled

GRAPH_BREAKS = (
    torch._dynamo.exc.Unsupported,
    torch._dynamo.exc.UserError,
    torch._dynamo.exc.InternalTorchDynamoError,
    torch._dynamo.exc.UncapturedHigherOrderOpError,
)
TOO_MANY_COMPILATIONS = torch._dynamo.exc.FailOnRecompileLimitHit
TRACING_FAILED = torch._dynamo.exc.TorchRuntimeError


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the pass over its arguments that only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def never_capture(function: Callable[..., Any]) -> None:
    """Keep Dynamo out of a function and all that it calls, at no cost to the call."""
    skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    torch._C._dynamo.eval_frame.set_code_exec_strategy(function.__code__, skip)


def capture_so_far() -> tuple[float, str]:
    """When Dynamo began the compilation in progress, and which guard failed to bring it about."""
    context = torch._dynamo.utils.get_metrics_context()
    if not context.in_progress():
        return time.time(), ""
    return context._start_time_ns / 1e9, context._metrics.get("recompile_reason") or ""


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
    """Show `record` each tensor that autograd saves, also while Dynamo is capturing."""
    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(False)
    try:
        with (
            torch.autograd.graph.saved_tensors_hooks(record, lambda x: x),
            enable_python_dispatcher(),
        ):
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


@contextlib.contextmanager
def around_fake_kernels(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make each call on fake tensors as `wrapper(stock, mode, func, args, kwargs)`."""
    stock = FakeTensorMode.dispatch

    def dispatch(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return wrapper(
            lambda: stock(mode, func, types, args, kwargs), mode, func, args, kwargs or {}
        )

    FakeTensorMode.dispatch = dispatch  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        FakeTensorMode.dispatch = stock  # type: ignore[method-assign]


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


def common_dtype(*operands: Any) -> torch.dtype:
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


def is_composite(func: OpOverload) -> bool:
    """Whether PyTorch defines the operator, and so its derivative, by other operators."""
    return func._can_decompose()


def forget_dispatch(func: OpOverload) -> None:
    func._dispatch_cache.clear()


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it is one of vmap's wrappers, which have no data of their own."""
    return not torch._C._has_storage(tensor) and tensor.layout == torch.strided


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def inside_custom_function() -> bool:
    """Whether the caller is the forward of a `torch.autograd.Function`."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Let a dispatch mode see composite operators whole, with symbolic sizes."""
    outside_function = torch.autograd.forward_ad._set_fwd_grad_enabled(True)
    with outside_function, enable_python_dispatcher(), torch._C._AutoDispatchBelowAutograd():
        yield


def autocast_inside(func: OpOverload, device_type: str) -> contextlib.AbstractContextManager[Any]:
    """Turn autocast back on for the parts of a composite that has no autocast rule of its own."""
    key = _Key.AutocastCUDA if device_type == "cuda" else _Key.AutocastCPU
    ruled = torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)
    return torch._C._SetExcludeDispatchKeyGuard(key, ruled)


def ddp_bucket_bytes() -> float:
    """The size of the gradient buckets of the DistributedDataParallel that is calling, if any."""
    active = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return active.bucket_bytes_cap if active is not None else float("inf")


@contextlib.contextmanager
def exporting() -> Iterator[FakeTensorMode]:
    """A fresh fake mode, whose symbolic sizes are not assumed to be over 1."""
    config: Any = shape_config
    with config.patch(backed_size_oblivious=True), _compiling_state_context():
        shapes = ShapeEnv(
            specialize_zero_one=False, duck_shape=False, assume_static_by_default=True
        )
        yield FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)


def new_size(shapes: ShapeEnv, hint: int) -> torch.SymInt:
    """A symbolic size of 1 or more."""
    source = ConstantSource(f"size{len(shapes.var_to_range)}")
    expr = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
    return shapes.create_symintnode(expr, hint=hint, source=source)  # type: ignore[return-value]


symbolic_tensor = torch._refs.tensor


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._get_backward_pre_hooks() or any(module._get_backward_hooks()))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    shared = sys.modules[torch.optim.Optimizer.__module__]
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or shared._global_optimizer_pre_hooks or shared._global_optimizer_post_hooks)


def has_replaced_step(optimizer: torch.optim.Optimizer) -> bool:
    """Schedulers replace `step` too, but only to see that it was called."""
    step = vars(optimizer).get("step")
    return step is not None and not hasattr(step, "_wrapped_by_lr_sched")


def tell_schedulers_of_step(optimizer: Any) -> None:
    optimizer._opt_called = True
