"""Naming the tensors that a module takes and returns."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ortgrad.errors import OrtgradError
from ortgrad.torch_internals import pytree


def named_tensors(tree: Any, root: str) -> dict[str, Tensor]:
    """The tensors in nested containers, as `root`, `root.0`, `root.key` and so on."""
    tensors = {}
    for path, leaf in pytree.tree_flatten_with_path(tree)[0]:
        keys = [str(entry).strip("[].'\"") for entry in path]
        if isinstance(leaf, Tensor):
            tensors[".".join([root, *keys] if root else keys)] = leaf
    return tensors


def named_results(result: Any) -> dict[str, Tensor]:
    """Name results by their keys or fields, or else `output`, `output.0` and so on."""
    keyed = isinstance(result, Mapping) or hasattr(result, "_fields")
    return named_tensors(result, "" if keyed else "output")


def bind(module: nn.Module, args: Any) -> inspect.BoundArguments:
    """`args` is a tuple of positional arguments, a dict of keyword arguments, or one tensor."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(module).__name__}.")
    signature = inspect.signature(module.forward)
    try:
        if isinstance(args, Mapping):
            return signature.bind(**args)
        return signature.bind(*(args if isinstance(args, tuple | list) else [args]))
    except TypeError as error:
        raise TypeError(f"`args` does not fit {type(module).__name__}.forward: {error}.") from None


def named_inputs(call: inspect.BoundArguments) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, argument in call.arguments.items():
        is_kwargs = call.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        tensors |= named_tensors(argument, "" if is_kwargs else name)
    return tensors


def loss_of(result: Any) -> Tensor:
    """A module's loss: its result, the first of several, or the one named `loss`."""
    loss = result
    if isinstance(result, Mapping):
        loss = result.get("loss")
    elif hasattr(result, "loss"):
        loss = result.loss
    elif isinstance(result, tuple | list) and result:
        loss = result[0]
    if not isinstance(loss, Tensor):
        description = f"a {type(result).__name__} without one"
    elif not loss.is_floating_point() or any(size != 1 for size in loss.shape):
        description = f"{loss.dtype} of shape {list(loss.shape)}"
    else:
        return loss
    raise OrtgradError(
        "The module must return its loss, a float scalar: alone, first in a tuple, or under the "
        f"name 'loss'. It returns {description}."
    )
