"""Classifying the nodes of Dynamo's FX graph, and finding the user's line for each."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from ortgrad.capture.modes import SWITCHES
from ortgrad.errors import Source
from ortgrad.torch_internals import COND, FakeTensor, HigherOrderOperator, pytree

_ORTGRAD = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    _ORTGRAD,
    contextlib.__file__,
    "<eval_with_key>",
)
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
PURE_PYTHON = ("_operator", "operator", "math", "builtins")
_TRACEABLE = (*PURE_PYTHON, "torch", "einops")
_DEFERRABLE = {"_assert_scalar", "_check", "sym_constrain_range_for_size", "_log_api_usage_once"}
_ASSIGNS_DATA = "_lower_version_count_by_1"  # Dynamo writes `x.data = y` as `set_`, and then this.
# These only exchange information with autograd or Python, so they stay in PyTorch.
_NON_COMPUTING = {
    "register_hook", "register_post_accumulate_grad_hook", "retain_grad", "requires_grad_",
    "grad", "backward",
    "detach_", "item", "tolist", "_assert_async", "_assert_tensor_metadata",
    _ASSIGNS_DATA, "rows_to_pack", "rows_to_pad",
    "shallow_copy_data_",  # How PyTorch 2.14 writes `x.data = y`.
}  # fmt: skip
_TRANSFERS = {"to", "cpu", "cuda", "copy_", "type", "type_as", "as_tensor"}
# A `meta` key: the user's operator, on the nodes that replace it.
WRITTEN_AS = "ortgrad.written_as"
KEEP_IN_PYTORCH = "ortgrad.stays"  # A `meta` key that keeps its node in PyTorch.


def example(node: fx.Node) -> Any:
    """The fake value that Dynamo computed for the node."""
    return node.meta.get("example_value")


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(example(node)) if isinstance(leaf, torch.Tensor)]


def name_of(node: fx.Node) -> str:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.split(".")[0] or str(node.target)


def _package(node: fx.Node) -> str:
    return (getattr(node.target, "__module__", None) or "torch").split(".")[0]


def user_line(traceback: str) -> str:
    """The innermost frame that is neither PyTorch's nor ours, or else PyTorch's innermost."""
    frames = [
        (path, line) for path, line in _FRAME.findall(traceback) if not path.startswith(_ORTGRAD)
    ]
    user_frames = [(path, line) for path, line in frames if is_user_code(path)] or frames
    return f"{user_frames[-1][0]}:{user_frames[-1][1]}" if user_frames else ""


def is_user_code(path: str) -> bool:
    return not path.startswith(_LIBRARIES)


def source_of(node: fx.Node) -> Source:
    name = node.meta.get(WRITTEN_AS) or name_of(node)
    if name == "autograd_function_apply":
        name = "a custom autograd.Function"
    return Source(name, user_line(node.stack_trace or ""), node.name, _submodule(node))


def _submodule(node: fx.Node) -> str:
    """The calling submodule's name. Dynamo writes "L['self'].blocks.0" for "blocks.0"."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].partition("]")[2].lstrip(".") if paths else ""


def touches_tensors(node: fx.Node) -> bool:
    return any(tensors_of(other) for other in (node, *node.all_input_nodes))


def is_weight(node: fx.Node) -> bool:
    value = example(node)
    trained = isinstance(value, torch.nn.Parameter) and value.requires_grad
    return trained and all(isinstance(size, int) for size in value.shape)


def is_arithmetic(node: fx.Node) -> bool:
    """Whether the node only computes with Python numbers."""
    pure = _package(node) in PURE_PYTHON or name_of(node).startswith(("sym_", "_sym_"))
    return pure and not touches_tensors(node)


def is_bookkeeping(node: fx.Node) -> bool:
    """Whether the node can wait until the piece around it has run."""
    return name_of(node) in _DEFERRABLE or node.target in SWITCHES or is_arithmetic(node)


def requires_grad(node: fx.Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_of(node))


def has_observable_gradient(node: fx.Node) -> bool:
    """Whether the user could ask for the gradient at this result, or hook it."""
    users = (user.op == "output" or name_of(user) in _NON_COMPUTING for user in node.users)
    return requires_grad(node) and any(users)


def stays_in_pytorch(node: fx.Node) -> bool:
    """Whether the node stays in PyTorch with no warning: it computes nothing, or is marked to."""
    moves = len(devices(node)) > 1 and name_of(node) in _TRANSFERS
    assigns = any(name_of(user) == _ASSIGNS_DATA for user in node.users)
    idle = name_of(node) in _NON_COMPUTING or not touches_tensors(node) or moves or assigns
    return idle or KEEP_IN_PYTORCH in node.meta


def devices(node: fx.Node) -> set[torch.device]:
    """The devices that the node uses. A 0-D CPU operand, which any device takes, is ignored."""
    operands = [tensor for other in node.all_input_nodes for tensor in tensors_of(other)]
    placed = [
        x for x in operands if x.dim() or x.device.type != "cpu" or name_of(node) in _TRANSFERS
    ]
    return {tensor.device for tensor in (*placed, *tensors_of(node))}


def obstacle(node: fx.Node) -> str | None:
    """Why the node cannot be translated, if that is known without trying."""
    if name_of(node) == "autograd_function_apply":
        return "its backward is Python code"
    nested = isinstance(node.target, HigherOrderOperator) and node.target is not COND
    if nested or node.op == "call_module":
        return "it runs a graph of its own"
    is_rewritten = node.meta.get(WRITTEN_AS)
    if node.op == "call_function" and not is_rewritten and _package(node) not in _TRACEABLE:
        return "Dynamo did not look inside it"
    if node.meta.get("unbacked_bindings"):
        return "the shape of its result depends on the data"
    for tensor in (t for other in (node, *node.all_input_nodes) for t in tensors_of(other)):
        if not isinstance(tensor, FakeTensor):
            return f"it takes a {type(tensor).__name__}"
    return None


def execute(node: fx.Node, env: Mapping[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), env.__getitem__)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)
