"""Patches to Dynamo's tracer, for the cases in which it departs from Python or cannot trace."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import fx

from ortgrad import dynamo_internals as dynamo
from ortgrad.capture import (
    associative_scan,
    backward_code,
    ctc,
    packed_sequences,
    setup_code,
    signals,
    substitutes,
    symbolic_arithmetic,
)
from ortgrad.capture.data_sizes import is_mask_beside_index
from ortgrad.capture.patches import Patches
from ortgrad.module import recompiles
from ortgrad.module.restart import HANDLED

_TORCH = os.path.dirname(torch.__file__) + os.sep
# Whether this thread captures one whole graph. None while it is not capturing for ortgrad.
_whole = contextvars.ContextVar[bool | None]("whole", default=None)
_watcher = contextvars.ContextVar[Callable[[Any], None] | None]("watcher", default=None)
_warned: set[str] = set()


@contextlib.contextmanager
def patched_dynamo(*, whole: bool) -> Iterator[None]:
    token = _whole.set(whole)
    try:
        with _patches:
            yield
    finally:
        _whole.reset(token)


@contextlib.contextmanager
def watching_calls(watch: Callable[[torch.nn.Module], None]) -> Iterator[None]:
    """Call `watch` with each module whose `forward` Dynamo is about to trace."""
    token = _watcher.set(watch)
    try:
        yield
    finally:
        _watcher.reset(token)


def allows_graph_breaks() -> bool:
    return _whole.get() is False


def _break_at_draw(*_: Any) -> NoReturn:
    """Dynamo would make a random number constant, or draw it out of order and pass a tensor."""
    dynamo.break_graph("a draw from Python's random generator")


def _draw_from_module(original: Callable[..., Any], tx: Any, function: Any, *arguments: Any) -> Any:
    """Allow random integers in a whole graph: they are drawn in order, and lose no precision."""
    if _whole.get() and function in (random.randint, random.randrange):
        return original(tx, function, *arguments)
    _break_at_draw()


def _as_argument(original: Callable[..., Any], instance: Any) -> Any:
    """Pass `generator=` to an operator as a graph input, which Dynamo cannot do itself."""
    if type(instance.value) is torch.Generator and instance.source is not None:
        return dynamo.generator_input(instance)
    return original(instance)


def _find_method(original: Callable[..., Any], instance: Any, *arguments: Any) -> Any:
    """The last argument is the method's name. PyTorch 2.11 passes no translator before it."""
    dynamo.guard_methods(dynamo.frame_in_progress(), instance, arguments[-1:])
    return original(instance, *arguments)


def _find_in_super(original: Callable[..., Any], parent: Any, tx: Any, name: str) -> Any:
    attribute = original(parent, tx, name)
    dynamo.guard_super(tx, parent, name)
    return attribute


def _call_module(original: Callable[..., Any], module: Any, tx: Any, *arguments: Any) -> Any:
    dynamo.guard_global_hooks(tx)
    result = original(module, tx, *arguments)  # A lazy module has its final class only after this.
    dynamo.guard_methods(tx, module, ["__call__", "forward"])
    return result


def _call_function(original: Callable[..., Any], function: Any, tx: Any, *arguments: Any) -> Any:
    if watch := _watcher.get():
        operands = [*function.self_args(), *arguments[0]]
        layer = dynamo.real_module(operands[0]) if operands else None
        if layer is not None and function.fn is type(layer).forward:
            watch(layer)
    for substitute in (setup_code.register_hook, associative_scan.call):
        if (result := substitute(function, tx, *arguments)) is not None:
            return result
    return packed_sequences.call_layer(original, function, tx, *arguments)


def _enter_with(original: Callable[..., Any], tx: Any, instruction: Any) -> Any:
    if _whole.get():  # After a break, Python would resume inside the block with no lock.
        setup_code.enter_lock(tx)
    return original(tx, instruction)


def _read_name(original: Callable[..., Any], builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Read a name such as `type(weight).__module__`, by which libraries find quantised weights."""
    owner = dynamo.torch_class(args[0])
    names = "__module__", "__name__", "__qualname__"
    if owner and (name := args[1].as_python_constant()) in names:
        return dynamo.constant(getattr(owner, name))
    return original(builtin, tx, args, kwargs)


def _run_node(original: Callable[..., Any], tracer: Any, node: fx.Node, *rest: Any) -> Any:
    result = symbolic_arithmetic.run_node(original, tracer, node, *rest)
    if is_mask_beside_index(node):
        dynamo.forget_matched_sizes(tracer, result)
    return result


def _add_node(original: Callable[..., fx.Node], tracer: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = original(tracer, *args, **kwargs)
    if not node.op.startswith("call_"):
        return node
    backward_code.check_order(node)
    if node.op == "call_method":
        dynamo.guard_tensor_method(next(dynamo.frames(tracer)), str(node.target))
    user_frames = (tx for tx in dynamo.frames(tracer) if not dynamo.file_of(tx).startswith(_TORCH))
    if any(map(dynamo.handles_errors, user_frames)):
        if not _whole.get():  # A call that has partly run cannot start again after an error.
            dynamo.break_graph("an operator inside a try block")
        node.meta[HANDLED] = True
    return node


# The patches, grouped by the case that needs them. A replacement's first argument is the function
# that it replaces.
_GROUPS: dict[str, dict[str, Callable[..., Any]]] = {
    "a custom autograd.Function": {dynamo.APPLY_FUNCTION: backward_code.apply_function},
    "a tensor hook that forward registers": {
        dynamo.REGISTER_HOOK: backward_code.defer_hook,
        dynamo.WRITE_HOOKS: backward_code.write_hooks,
    },
    "Python's random numbers": {
        dynamo.DRAW: _draw_from_module,
        dynamo.MAKE_GENERATOR: _break_at_draw,
        dynamo.USE_GENERATOR: _break_at_draw,
    },
    "a method that is replaced later": {dynamo.FIND_METHOD: _find_method},
    "a base class's method that is added later": {dynamo.FIND_IN_SUPER: _find_in_super},
    "a forward or a global hook that is set later": {dynamo.CALL_MODULE: _call_module},
    "an error inside a try block": {dynamo.ADD_NODE: _add_node},
    "a loop over a size that varies": {dynamo.STEP: recompiles.step},
    # Dynamo refuses this because of AOTAutograd. Here PyTorch makes the call between two pieces.
    "requires_grad_() on an inner tensor": {dynamo.CHECK_NEW_LEAVES: lambda *_: None},
    "a lock": {dynamo.ENTER_WITH: _enter_with},
    "the name of a tensor's class": {dynamo.GETATTR: _read_name},
    "a packed sequence, or a module hook that forward registers": {
        dynamo.CALL_FUNCTION: _call_function,
        dynamo.READ_FROM_MODULE: setup_code.read_hooks,
        dynamo.CALL_SKIPPED: packed_sequences.call_skipped,
    },
    "a generator of PyTorch's": {dynamo.AS_ARGUMENT: _as_argument},
    "one of PyTorch's functions that branch on data": {
        dynamo.CALL_FUNCTION: substitutes.call,
        dynamo.CALL_TORCH: substitutes.call,
        dynamo.CALL_METHOD: substitutes.call_method,
    },
    "the lengths of ctc_loss": {dynamo.CALL_TORCH: ctc.call_torch},
    "a signal whose length varies": {dynamo.CALL_TORCH: signals.call_torch},
    "arithmetic on a size that varies": {dynamo.RUN_NODE: _run_node},
}
# PyTorch 2.11 lacks these. Without their patches the graph only breaks, which the user is told.
_OPTIONAL = {dynamo.CHECK_NEW_LEAVES, dynamo.GETATTR}


def _install(undo: contextlib.ExitStack) -> None:
    # The patches nearly double the stack frames that Dynamo needs for each call that it inlines.
    undo.callback(sys.setrecursionlimit, sys.getrecursionlimit())
    sys.setrecursionlimit(2 * sys.getrecursionlimit())
    for subject, group in _GROUPS.items():
        try:
            locations = [dynamo.locate(path) for path in group]
        except LookupError as missing:
            if subject not in _warned and not _OPTIONAL.issuperset(group):
                _warned.add(subject)
                text = f"This PyTorch has no {missing}, so {subject} may not act as in eager."
                warnings.warn(text, RuntimeWarning, stacklevel=1)
            continue
        for (owner, name), replacement in zip(locations, group.values(), strict=True):
            patched = _only_for_ortgrad(inspect.getattr_static(owner, name), replacement)
            undo.enter_context(mock.patch.object(owner, name, patched))


@functools.cache
def _only_for_ortgrad(
    original: Callable[..., Any], replacement: Callable[..., Any]
) -> Callable[..., Any]:
    """Use the replacement only on threads that capture for ortgrad, not for another backend."""

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if _whole.get() is None:
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    return dispatch


_patches = Patches(_install)
