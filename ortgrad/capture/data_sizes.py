"""Operators whose results' sizes depend on the data, such as indexing by a boolean mask.

Each becomes three nodes: one computes the size, `item` reads it, and one takes it as an ordinary
size. The piece ends at `item`, so the next piece's kernels know the size when they start.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ortgrad import torch_internals as internals
from ortgrad.capture import nodes as kinds
from ortgrad.torch_internals import pytree


@torch.library.custom_op("ortgrad::nonzero", mutates_args=())
def counted_nonzero(x: Tensor, count: int) -> Tensor:
    """`x.nonzero()`. In ONNX Runtime it fails unless there are exactly `count` nonzeros."""
    return x.nonzero()


@counted_nonzero.register_fake
def _(x: Tensor, count: int) -> Tensor:
    return x.new_empty((x.dim(), count), dtype=torch.int64).t()


class _Rule(NamedTuple):
    measure: Callable[..., Tensor]  # Computes the size from the operator's arguments.
    compute: Callable[..., Any]  # Computes the result from the size and the same arguments.


def _count_nonzero(input: Tensor, as_tuple: bool = False) -> Tensor:
    return input.count_nonzero()


def _nonzero(count: int, input: Tensor, as_tuple: bool = False) -> Any:
    if as_tuple:
        return counted_nonzero(torch.atleast_1d(input), count).unbind(1)
    return counted_nonzero(input, count)


def is_mask(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.bool and x.dim() > 0


def _count_index(x: Tensor, index: Any) -> Tensor:
    return next(filter(is_mask, _entries(index))).count_nonzero()


def _index(count: int, x: Tensor, index: Any) -> Tensor:
    parts = (_nonzero(count, i, True) if is_mask(i) else [i] for i in _entries(index))
    return x[tuple(entry for part in parts for entry in part)]


def _entries(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _count_selected(input: Tensor, mask: Tensor) -> Tensor:
    return torch.broadcast_tensors(input, mask)[1].count_nonzero()


def _masked_select(count: int, input: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(input, mask)
    return _index(count, x.flatten(), mask.flatten())


def _count_repeats(input: Tensor, repeats: Tensor | None = None, dim: int | None = None) -> Tensor:
    if repeats is None:
        return input.sum().clamp(min=0)
    return repeats.expand(input.numel() if dim is None else input.shape[dim]).sum().clamp(min=0)


def _repeat(count: int, *args: Any, **kwargs: Any) -> Tensor:
    return torch.repeat_interleave(*args, **kwargs, output_size=count)


def _count_bins(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    return torch.cat([input.long() + 1, input.new_full([1], minlength, dtype=torch.int64)]).max()


def _bincount(count: int, input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    if weights is None:
        weights = torch.ones_like(input, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(count).scatter_add(0, input.long(), weights)


def _starts(x: Tensor) -> Tensor:
    """A mask of the positions where a run of equal values begins."""
    positions = torch.arange(x.shape[0], device=x.device)
    return (x != x[(positions - 1).clamp(min=0)]) | (positions == 0)


def _runs(count: int, x: Tensor, order: Tensor | None, inverse: bool, counts: bool) -> Any:
    """The results of `unique_consecutive` on `x`, after sorting it by `order` if one is given."""
    flat = x.flatten() if order is None else x.flatten()[order]
    starts = _starts(flat)
    numbers = starts.cumsum(0) - 1
    results = [_index(count, flat, starts)]
    if inverse:
        results.append(
            (numbers if order is None else numbers.scatter(0, order, numbers)).view_as(x)
        )
    if counts:
        results.append(_bincount(count, numbers))
    return tuple(results) if inverse or counts else results[0]


def _count_unique(input: Tensor, *_: Any, **__: Any) -> Tensor:
    return _starts(input.flatten().sort()[0]).count_nonzero()


def _unique(
    count: int,
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: None = None,
) -> Any:
    return _runs(count, input, input.flatten().argsort(), return_inverse, return_counts)


def _count_runs(input: Tensor, *_: Any, **__: Any) -> Tensor:
    return _starts(input.flatten()).count_nonzero()


def _unique_consecutive(
    count: int,
    input: Tensor,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: None = None,
) -> Any:
    return _runs(count, input, None, return_inverse, return_counts)


def _where(count: int, condition: Tensor) -> Any:
    return _nonzero(count, condition, True)


def _count_where(condition: Tensor) -> Tensor:
    return condition.count_nonzero()


_RULES = {
    "argwhere": _Rule(_count_nonzero, _nonzero),
    "bincount": _Rule(_count_bins, _bincount),
    "getitem": _Rule(_count_index, _index),
    "masked_select": _Rule(_count_selected, _masked_select),
    "nonzero": _Rule(_count_nonzero, _nonzero),
    "repeat_interleave": _Rule(_count_repeats, _repeat),
    "unique": _Rule(_count_unique, _unique),
    "unique_consecutive": _Rule(_count_runs, _unique_consecutive),
    "where": _Rule(_count_where, _where),
}


def count_first(module: fx.GraphModule) -> None:
    """Rewrite each operator with a data-dependent size as its three nodes, in place."""
    counts: dict[Any, fx.Node] = {}
    for node in list(module.graph.nodes):
        name = kinds.name_of(node)
        if not (node.op.startswith("call_") and name in _RULES and _applies(name, node)):
            continue
        if (size := _new_size(node)) is None:
            continue
        rule, key = _RULES[name], internals.original_expression(size)
        with module.graph.inserting_before(node):
            if key not in counts:  # A mask that is used again has the same count.
                counter = module.graph.call_function(rule.measure, node.args, node.kwargs)
                counts[key] = module.graph.call_method("item", (counter,))
                scalar = kinds.tensors_of(node)[0].new_empty((), dtype=torch.int64)
                for new, value in ((counter, scalar), (counts[key], size)):
                    new.meta = {**node.meta, "example_value": value, "unbacked_bindings": None}
                    new.meta[kinds.WRITTEN_AS] = name
                counts[key].meta |= {"unbacked_bindings": {key: ()}, kinds.WRITTEN_AS: None}
        node.op, node.target, node.args = "call_function", rule.compute, (counts[key], *node.args)
        node.meta |= {"unbacked_bindings": None, kinds.WRITTEN_AS: name}
    module.recompile()


def is_counted(node: fx.Node) -> bool:
    """Whether `count_first` created or rewrote the node."""
    return bool(node.meta.get(kinds.WRITTEN_AS))


def _applies(name: str, node: fx.Node) -> bool:
    args, kwargs = fx.map_arg((node.args, node.kwargs), kinds.example)
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    plain = all(isinstance(x, internals.FakeTensor) and x.layout == torch.strided for x in tensors)
    if not (plain and tensors and kinds.tensors_of(node)) or kwargs.get("out") is not None:
        return False
    if name == "getitem":
        masks = sum(map(is_mask, _entries(args[1])))
        return node.target is operator.getitem and isinstance(args[0], Tensor) and masks == 1
    if name.startswith("unique"):
        return kwargs.get("dim") is None and len(args) < 4 and not kinds.requires_grad(node)
    if name == "repeat_interleave":
        return "output_size" not in kwargs and len(tensors) == min(len(args) + len(kwargs), 2)
    return (
        len(tensors) == 1
        if name == "where"
        else not (name == "bincount" and tensors[-1].requires_grad)
    )


def is_mask_beside_index(node: fx.Node) -> bool:
    """Whether the node indexes by one mask, and by a tensor whose size depends on the data."""
    if node.target is not operator.getitem:
        return False
    indices = [x for other in node.all_input_nodes[1:] for x in kinds.tensors_of(other)]
    sizes = (size for x in indices if not is_mask(x) for size in x.shape)
    return sum(map(is_mask, indices)) == 1 and any(map(internals.is_unbacked, sizes))


def _new_size(node: fx.Node) -> Any:
    """The result's data-dependent size, if it has exactly one new one."""

    def unknown(nodes: Any) -> dict[Any, Any]:
        sizes = (size for other in nodes for x in kinds.tensors_of(other) for size in x.shape)
        return {internals.original_expression(s): s for s in sizes if internals.is_unbacked(s)}

    known, sizes = unknown(node.all_input_nodes), unknown([node])
    new = [size for key, size in sizes.items() if key not in known and key.is_Symbol]
    if not new and is_mask_beside_index(node):  # The other index has as many elements.
        others = [x for x in node.all_input_nodes[1:] if not is_mask(kinds.example(x))]
        new = [size for key, size in unknown(others).items() if key in sizes and key.is_Symbol]
    return new[0] if len(new) == 1 else None
