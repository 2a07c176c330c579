"""Where Dynamo's tracer departs from Python, and what ortgrad has it do in place of that."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import fx

from ortgrad import dynamo_internals as dynamo
from ortgrad.capture import (
    arithmetic,
    associative_scan,
    backward_code,
    ctc,
    packing,
    setup_code,
    signals,
    substitutes,
)
from ortgrad.capture.data_sizes import is_mask_beside_index
from ortgrad.capture.patches import Patches
from ortgrad.module import recompiles
from ortgrad.module.restart import HANDLED

_TORCH = os.path.dirname(torch.__file__) + os.sep
# Whether this thread captures one whole graph. None while it is not capturing for ortgrad.
_whole = contextvars.ContextVar[bool | None]("whole", default=None)
_watcher = contextvars.ContextVar[Callable[[Any], None] | None]("watcher", default=None)
_told: set[str] = set()


@contextlib.contextmanager
def corrections(*, whole: bool) -> Iterator[None]:
    token = _whole.set(whole)
    try:
        with _patches:
            yield
    finally:
        _whole.reset(token)


@contextlib.contextmanager
def watching_calls(watch: Callable[[torch.nn.Module], None]) -> Iterator[None]:
    """Show `watch` each module whose `forward` Dynamo is about to trace."""
    token = _watcher.set(watch)
    try:
        yield
    finally:
        _watcher.reset(token)


def is_in_parts() -> bool:
    return _whole.get() is False


def _draw(*_: Any) -> NoReturn:
    """Dynamo would freeze the draw, or make it out of turn and pass it as a tensor."""
    dynamo.break_graph("a draw from Python's random generator")


def _draw_from_module(stock: Callable[..., Any], tx: Any, function: Any, *arguments: Any) -> Any:
    """Before one whole graph the draws are made in turn, and an integer loses nothing."""
    if _whole.get() and function in (random.randint, random.randrange):
        return stock(tx, function, *arguments)
    _draw()


def _as_argument(stock: Callable[..., Any], instance: Any) -> Any:
    """Dynamo has no way to pass `generator=` to an operator."""
    if type(instance.value) is torch.Generator and instance.source is not None:
        return dynamo.generator_input(instance)
    return stock(instance)


def _find_method(stock: Callable[..., Any], instance: Any, tx: Any, name: str) -> Any:
    dynamo.guard_methods(tx, instance, [name])
    return stock(instance, tx, name)


def _find_in_super(stock: Callable[..., Any], parent: Any, tx: Any, name: str) -> Any:
    found = stock(parent, tx, name)
    dynamo.guard_super(tx, parent, name)
    return found


def _call_module(stock: Callable[..., Any], module: Any, tx: Any, *arguments: Any) -> Any:
    dynamo.guard_global_hooks(tx)
    result = stock(module, tx, *arguments)  # A lazy module has its final class only after this.
    dynamo.guard_methods(tx, module, ["__call__", "forward"])
    return result


def _call_function(stock: Callable[..., Any], function: Any, tx: Any, *arguments: Any) -> Any:
    if watch := _watcher.get():
        given = [*function.self_args(), *arguments[0]]
        layer = dynamo.real_module(given[0]) if given else None
        if layer is not None and function.fn is type(layer).forward:
            watch(layer)
    for substitute in (setup_code.register_hook, associative_scan.call):
        if (result := substitute(function, tx, *arguments)) is not None:
            return result
    return packing.call_layer(stock, function, tx, *arguments)


def _enter_with(stock: Callable[..., Any], tx: Any, instruction: Any) -> Any:
    if _whole.get():  # After a break, Python would resume inside the block with no lock.
        setup_code.enter_lock(tx)
    return stock(tx, instruction)


def _read_name(stock: Callable[..., Any], builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Libraries tell quantised weights by `type(weight).__module__`, which Dynamo cannot read."""
    owner = dynamo.torch_class(args[0])
    if owner and (name := args[1].as_python_constant()) in (
        "__module__",
        "__name__",
        "__qualname__",
    ):
        return dynamo.constant(getattr(owner, name))
    return stock(builtin, tx, args, kwargs)


def _run_node(stock: Callable[..., Any], tracer: Any, node: fx.Node, *rest: Any) -> Any:
    result = arithmetic.run_node(stock, tracer, node, *rest)
    if is_mask_beside_index(node):
        dynamo.forget_matched_sizes(tracer, result)
    return result


def _add_node(stock: Callable[..., fx.Node], tracer: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = stock(tracer, *args, **kwargs)
    if not node.op.startswith("call_"):
        return node
    backward_code.check_order(node)
    if node.op == "call_method":
        dynamo.guard_tensor_method(next(dynamo.frames(tracer)), str(node.target))
    own = (tx for tx in dynamo.frames(tracer) if not dynamo.file_of(tx).startswith(_TORCH))
    if any(map(dynamo.handles_errors, own)):
        if not _whole.get():  # A call that has partly run cannot start again after an error.
            dynamo.break_graph("an operator inside a try block")
        node.meta[HANDLED] = True
    return node


# What each group is for, and its replacements. Each is given the function that it replaces.
_GROUPS: dict[str, dict[str, Callable[..., Any]]] = {
    "a custom autograd.Function": {dynamo.APPLY_FUNCTION: backward_code.apply_function},
    "a tensor hook that forward registers": {
        dynamo.REGISTER_HOOK: backward_code.defer_hook,
        dynamo.WRITE_HOOKS: backward_code.write_hooks,
    },
    "Python's random numbers": {
        dynamo.DRAW: _draw_from_module,
        dynamo.MAKE_GENERATOR: _draw,
        dynamo.USE_GENERATOR: _draw,
    },
    "a method that is replaced later": {dynamo.FIND_METHOD: _find_method},
    "a base class's method that is added later": {dynamo.FIND_IN_SUPER: _find_in_super},
    "a forward or a global hook that is set later": {dynamo.CALL_MODULE: _call_module},
    "an error inside a try block": {dynamo.ADD_NODE: _add_node},
    "a loop over a size that varies": {dynamo.STEP: recompiles.step},
    # Dynamo refuses it for AOTAutograd's sake. Here PyTorch makes the call between two pieces.
    "requires_grad_() on an inner tensor": {dynamo.CHECK_NEW_LEAVES: lambda *_: None},
    "a lock": {dynamo.ENTER_WITH: _enter_with},
    "the name of a tensor's class": {dynamo.GETATTR: _read_name},
    "a packed sequence, or a module hook that forward registers": {
        dynamo.CALL_FUNCTION: _call_function,
        dynamo.READ_FROM_MODULE: setup_code.read_hooks,
        dynamo.CALL_SKIPPED: packing.call_skipped,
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


def _install(undo: contextlib.ExitStack) -> None:
    # The replacements nearly double the frames that Dynamo needs for each call that it follows.
    undo.callback(sys.setrecursionlimit, sys.getrecursionlimit())
    sys.setrecursionlimit(2 * sys.getrecursionlimit())
    for subject, group in _GROUPS.items():
        try:
            places = [dynamo.locate(path) for path in group]
        except LookupError as missing:
            if subject not in _told:
                _told.add(subject)
                text = f"This PyTorch has no {missing}, so {subject} may not act as in eager."
                warnings.warn(text, RuntimeWarning, stacklevel=1)
            continue
        for (owner, name), replacement in zip(places, group.values(), strict=True):
            stock = vars(owner)[name]
            undo.callback(setattr, owner, name, stock)
            setattr(owner, name, _only_for_us(stock, replacement))


@functools.cache
def _only_for_us(stock: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Another thread may be compiling for another backend."""

    def either(*args: Any, **kwargs: Any) -> Any:
        if _whole.get() is None:
            return stock(*args, **kwargs)
        return replacement(stock, *args, **kwargs)

    return either


_patches = Patches(_install)
