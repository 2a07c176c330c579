"""Recomputing a piece's outputs in PyTorch, for the case that its backward graph fails."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ortgrad import torch_internals as internals
from ortgrad.capture import nodes as kinds
from ortgrad.capture.attention import Kernel, Plan, Signature
from ortgrad.capture.complexes import as_pairs
from ortgrad.capture.piece import Alias, Piece
from ortgrad.capture.symbolic import Call
from ortgrad.capture.translations.attention import attention_plan
from ortgrad.capture.translations.random import drawn_mask, mask_bits, mask_key
from ortgrad.capture.translator import aten
from ortgrad.errors import UnsupportedError
from ortgrad.module.fallback import Policy
from ortgrad.torch_internals import pytree

# The operator with which each attention kernel draws its dropout mask.
_KERNELS = {
    aten.bernoulli_: Kernel.MATH,
    aten.native_dropout: Kernel.MATH,
    aten._scaled_dot_product_flash_attention: Kernel.FLASH,
    aten._scaled_dot_product_efficient_attention: Kernel.EFFICIENT,
    aten._scaled_dot_product_cudnn_attention: Kernel.CUDNN,
}


class PieceReplay:
    """The `Replay` of one call. `operands` has None for each tensor, since `outputs` gets those."""

    def __init__(
        self, piece: Piece, policy: Policy, operands: Sequence[Any], draws: Sequence[Call]
    ) -> None:
        self._piece, self._policy, self._operands, self._draws = piece, policy, operands, draws

    def fall_back(self, reason: str) -> None:
        first = kinds.source_of(self._piece.nodes[0])
        where = first._replace(operator=f"the backward pass of the graph from {first.operator} on")
        self._policy.fall_back(UnsupportedError(reason.rstrip(". "), where), self._piece.work)

    def outputs(self, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        piece, operands = self._piece, list(self._operands)
        tensors, outputs = list(inputs[: len(piece.tensors)]), dict[int, Tensor]()
        for position in piece.paired:
            tensors[position] = torch.view_as_complex(tensors[position])
        for edit in piece.edits:
            outputs[edit.output] = tensors[edit.input] = tensors[edit.input].clone()
        for position, tensor in zip(piece.tensors, tensors, strict=True):
            operands[position] = tensor
        with _SameDraws(zip(self._draws, inputs[len(tensors) :], strict=False)):
            results = piece.run_in_pytorch(operands)
        aliases = pytree.tree_leaves(piece.returns, lambda leaf: isinstance(leaf, Alias))
        for alias, result in zip(aliases, pytree.tree_leaves(results), strict=True):
            if isinstance(alias, Alias) and alias.position >= len(tensors) and result.requires_grad:
                outputs[alias.position - len(tensors)] = _memory_of(result)
        return [
            as_pairs(outputs[i]) if i in outputs else None for i in range(len(piece.graph.outputs))
        ]


def _memory_of(view: Tensor) -> Tensor:
    """The graph output for a result: the whole base of the view, with its axes in memory order."""
    base = internals.base_of(view)
    strides = base.stride()
    return base.permute(sorted(range(base.dim()), key=lambda axis: -strides[axis]))


class _SameDraws(internals.TorchDispatchMode):
    """Gives each random operator the numbers that it drew in the forward pass."""

    def __init__(self, draws: Iterator[tuple[Call, Tensor]]) -> None:
        super().__init__()
        # An attention plan with no dropout only chooses a kernel, and draws nothing.
        self._draws = (
            (call, drawn)
            for call, drawn in draws
            if call.func is not attention_plan or Signature(*call.args).dropout
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_random(func, args):
            return internals.call_from_mode(func, args, kwargs)
        drawn: Any
        call, drawn = next(self._draws, (None, None))
        if call is not None and call.func in (mask_bits, mask_key):
            keep = drawn_mask(call, drawn)
            if func is aten.bernoulli_.float and args[0].numel() == keep.numel():
                return args[0].copy_(keep.view(args[0].shape))
            if func is aten.native_dropout.default and args[0].shape == keep.shape:
                return args[0] * keep / (1 - args[1]), keep
        elif call is not None and call.func is attention_plan:
            plan, signature = Plan.of(int(drawn)), Signature(*call.args)
            if _KERNELS.get(func.overloadpacket) is plan.kernel:
                with plan.drawing(signature.device, signature.dropout):
                    return internals.call_from_mode(func, args, kwargs)
        elif call is not None and _family(call.func) == _family(func):
            return args[0].copy_(drawn) if internals.schema(func).is_mutable else drawn
        raise UnsupportedError(f"PyTorch cannot draw the same numbers again for {func}")


def _is_random(func: Any, args: Sequence[Any]) -> bool:
    """Whether a call draws numbers. Attention and cuDNN's layers have the tag even at dropout 0."""
    formal = internals.schema(func).arguments
    values = (*args, *(a.default_value for a in formal[len(args) :]))
    rates = [x for a, x in zip(formal, values, strict=True) if a.name in ("dropout", "dropout_p")]
    return torch.Tag.nondeterministic_seeded in func.tags and all(rates)


def _family(func: Any) -> tuple[str, bool]:
    name = func.overloadpacket.__name__.removesuffix("_functional").rstrip("_")
    return name, "Tensor" in func.name()
