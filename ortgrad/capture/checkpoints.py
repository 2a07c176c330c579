"""Capturing `torch.utils.checkpoint`, so that PyTorch's checkpoint runs the body as in eager.

Dynamo's node mixes the user's arguments with everything that the function closes over, drops unused
results, and is never reentrant. In a graph for ortgrad, `checkpoint` below replaces it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, fx

from ortgrad import torch_internals as internals
from ortgrad.capture import nodes as kinds
from ortgrad.capture.checkpoint_effects import allowing_effects
from ortgrad.errors import UnsupportedError

_OPTIONS = ("use_reentrant", "preserve_rng_state", "early_stop", "determinism_check")
_NO_CONTEXT = torch.utils.checkpoint.noop_context_fn


def checkpoint(
    body: Callable[..., Any],
    *operands: Any,
    arguments: Sequence[Tensor],
    positions: Sequence[int | None],
    **options: Any,
) -> Any:
    """Checkpoint `body`. `arguments` are the user's tensors, at `positions` among the operands."""
    if options.get("use_reentrant") is not False and any(x.requires_grad for x in arguments):
        # The inner backward pass would free the tensors that an earlier piece has saved. So a
        # tensor with a history is passed as an argument, which gets its gradient in the outer pass.
        computed = [i for i, x in enumerate(operands) if i not in positions and _has_history(x)]
        arguments = [
            *arguments,
            *(internals.untracked_view(operands[i], operands[i].shape) for i in computed),
        ]
        positions = [*positions, *computed]
    # Only the checkpoint may hold its arguments, or saved-tensor hooks could not offload them.
    enclosed = [None if i in positions else x for i, x in enumerate(operands)]

    def function(*args: Tensor) -> Any:
        passed = dict(zip(positions, args, strict=True))
        return body(*(passed.get(i, x) for i, x in enumerate(enclosed)))

    return torch.utils.checkpoint.checkpoint(function, *arguments, **options)


def adopt(node: fx.Node) -> UnsupportedError:
    """Convert Dynamo's own checkpoint node to ours, and return the warning for it.

    This is for a checkpoint that could not be intercepted. Dynamo's node would not restore the
    random state.
    """
    preserves = node.kwargs.get("preserve_rng_state", True)
    options = {"use_reentrant": False, "preserve_rng_state": preserves}
    node.target, node.kwargs = checkpoint, {"arguments": [], "positions": [], **options}
    reason = "Dynamo did not show its arguments, so its second run may differ from eager's"
    return UnsupportedError(reason, kinds.source_of(node))


def _has_history(x: Any) -> bool:
    return isinstance(x, Tensor) and x.grad_fn is not None


def _capture(call: internals.CheckpointCall) -> Any:
    options = {name: call.constant(name) for name in _OPTIONS if name in call.kwargs}
    reentrant = options.get("use_reentrant") is not False
    if "context_fn" in call.kwargs and call.constant("context_fn") is not _NO_CONTEXT:
        call.refuse("a checkpoint's context_fn may change what its second run does")
    extra = call.kwargs.keys() - {*_OPTIONS, "context_fn", "debug"}
    if reentrant and (extra or ("debug" in call.kwargs and call.constant("debug"))):
        call.refuse("a reentrant checkpoint takes no such keyword")
    arguments = call.tensors()
    twice = reentrant and torch.is_grad_enabled() and any(map(kinds.requires_grad, arguments))
    call.wrap_function(functools.partial(allowing_effects, reentrant=twice))
    if not reentrant or not torch.is_grad_enabled():
        result, node = call.trace()
    elif twice:
        result, node = _trace_both_runs(call)
    else:
        with torch.no_grad():  # There will be no second run.
            result, node = call.trace()
    operands = node.args[1:]
    positions = [operands.index(x) if x in operands else None for x in arguments]
    node.target = checkpoint
    node.kwargs = {"arguments": arguments, "positions": positions, **options}
    return result.items[0]


def _trace_both_runs(call: internals.CheckpointCall) -> tuple[Any, fx.Node]:
    """A reentrant checkpoint first runs without gradients. One graph must serve for both runs."""
    call.separate_arguments()
    with torch.no_grad():
        first = _fingerprint(call.trace_body(), call.body)
    result, node = call.trace()
    if _fingerprint(node.args, call.body) != first:
        call.refuse("a reentrant checkpoint's function does something else without gradients")
    if not call.is_flat(result.items[0]):
        call.refuse("a reentrant checkpoint returns neither a tensor nor a tuple of them")
    if any(y.is_floating_point() and not y.requires_grad for y in kinds.tensors_of(node)):
        call.refuse("a reentrant checkpoint returns a tensor that has no gradient")
    return result, node


def _fingerprint(args: Sequence[Any], body: Callable[[fx.Node], fx.Graph | None]) -> list[Any]:
    """A comparable description of a body and its operands, which ignores the grad mode."""
    graph = body(args[0])
    assert graph is not None
    return [*args[1:], *_node_fingerprints(graph, body)]


def _node_fingerprints(graph: fx.Graph, body: Callable[[fx.Node], fx.Graph | None]) -> list[Any]:
    nodes = [node for node in graph.nodes if node.target is not internals.SET_GRAD_ENABLED]
    # The first run of a nested checkpoint leaves a body that nothing calls.
    nodes = [node for node in nodes if node.op != "get_attr" or node.users]
    names = {node: f"%{i}" for i, node in enumerate(nodes)}

    def step(node: fx.Node) -> Any:
        if node.op == "get_attr" and (inner := body(node)):
            return _node_fingerprints(inner, body)
        target = None if node.op == "placeholder" else node.target
        return target, repr(fx.map_arg((node.args, node.kwargs), names.__getitem__))

    return list(map(step, nodes))


def _sequential(
    functions: Any, segments: int, input: Any, use_reentrant: bool | None = None, **options: Any
) -> Any:
    """A traceable `checkpoint_sequential`. As in PyTorch, the last segment is a plain call."""
    layers = list(functions.children() if isinstance(functions, torch.nn.Sequential) else functions)
    if not 0 < segments <= len(layers) or options.keys() - {"preserve_rng_state"}:
        raise ValueError("this leaves the call to PyTorch, which has its own error")
    size = len(layers) // segments
    rest = size * (segments - 1)
    for start in range(0, rest, size):
        segment = functools.partial(_chain, layers[start : start + size])
        input = torch.utils.checkpoint.checkpoint(
            segment, input, use_reentrant=use_reentrant, **options
        )
    return _chain(layers[rest:], input)


def _chain(layers: Sequence[Callable[[Any], Any]], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


internals.capture_checkpoints(_capture)
internals.trace_instead(torch.utils.checkpoint.checkpoint_sequential, _sequential)
