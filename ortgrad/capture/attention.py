"""Attention on a GPU, where PyTorch's fused kernels never hold the whole matrix of scores.

A target with library calls runs those kernels inside its graph. On other targets, attention that
they would fuse stays in PyTorch.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from onnx_ir import Value
from torch import Tensor, fx
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from ortgrad.capture.library_calls import Family, is_offered
from ortgrad.capture.nodes import KEEP_IN_PYTORCH, example, name_of, source_of, tensors_of
from ortgrad.capture.seeds import next_host_seed, seeding
from ortgrad.errors import UnsupportedError
from ortgrad.graph import notes
from ortgrad.graph.inference import unknown
from ortgrad.torch_internals import aten

# Up to this many keys, float32 scores take about as much memory as a block's other activations.
_FEW_KEYS = 256
_REASON = "on a GPU, PyTorch's fused kernel takes less memory than ONNX Runtime's operators"
_MAX_STATES = 1024
_states: dict[int, Tensor] = {}  # The generator states that `Plan.as_eager` saved, by number.
_numbers = itertools.count(1)


class Kernel(enum.IntEnum):
    """PyTorch's attention kernels, numbered as in `SDPBackend`."""

    MATH, FLASH, EFFICIENT, CUDNN = range(4)


class Plan(NamedTuple):
    """The kernel and dropout seed of one call, chosen on the host before the forward pass.

    Backward reads the same plan, so it does not depend on what PyTorch's flags are by then.
    """

    kernel: Kernel
    seed: int = 0  # If negative, it is minus the number of a state that `as_eager` saved.

    @property
    def number(self) -> int:
        return self.seed * len(Kernel) + self.kernel

    @classmethod
    def of(cls, number: int) -> Plan:
        seed, kernel = divmod(number, len(Kernel))
        return cls(Kernel(kernel), seed)

    @classmethod
    def as_eager(cls, device: torch.device) -> Plan:
        """A plan with the dropout mask that eager's unfused attention would draw next."""
        _states[number := next(_numbers)] = _generator(device).get_state()
        _states.pop(number - _MAX_STATES, None)
        return cls(Kernel.MATH, -number)

    @contextlib.contextmanager
    def drawing(self, device: torch.device, dropout: float) -> Iterator[None]:
        """Seed the device's default generator for this block, since the kernels take no other."""
        if not dropout:
            yield
            return
        generator = _generator(device)
        with seeding:
            before = generator.get_state()
            try:
                if self.seed < 0:
                    generator.set_state(_states[-self.seed])
                else:
                    generator.manual_seed(self.seed)
                yield
            finally:
                generator.set_state(before)


class Signature(NamedTuple):
    """The properties of a call that decide which kernel PyTorch picks."""

    shapes: tuple[tuple[int, ...], ...]  # Of the query, the key, the value and any mask.
    requires_grad: tuple[bool, ...]
    dtype: torch.dtype
    device: torch.device
    dropout: float
    causal: bool

    def chosen(self) -> Kernel:
        """The kernel that eager would run now."""
        *arguments, grouped = _examples(self)
        number = aten._fused_sdp_choice.default(*arguments, enable_gqa=grouped)
        return Kernel(number) if number < len(Kernel) else Kernel.MATH

    def fused_kernels(self) -> list[Kernel]:
        """The fused kernels that eager could run, if its flags allowed them all."""
        tests = {
            Kernel.FLASH: cuda.can_use_flash_attention,
            Kernel.EFFICIENT: cuda.can_use_efficient_attention,
            Kernel.CUDNN: cuda.can_use_cudnn_attention,
        }
        with sdpa_kernel([SDPBackend(int(kernel)) for kernel in Kernel]):
            return [k for k, test in tests.items() if test(cuda.SDPAParams(*_examples(self)))]


@functools.lru_cache(64)
def _examples(s: Signature) -> tuple[Any, ...]:
    """Arguments with this signature. Each tensor is one row, expanded."""
    with torch.inference_mode(False):
        q, k, v, *mask = (
            torch.empty(shape[-1], dtype=s.dtype, device=s.device)
            .expand(shape)
            .requires_grad_(needs_grad)
            for shape, needs_grad in zip(s.shapes, s.requires_grad, strict=True)
        )
    return q, k, v, mask[0] if mask else None, s.dropout, s.causal, q.shape[1] != k.shape[1]


def draw_plan(signature: Signature) -> Tensor:
    seed = next_host_seed(signature.device) if signature.dropout else 0
    return torch.tensor([Plan(signature.chosen(), seed).number], device="cpu")


def as_plan(x: Value) -> Value:
    """Mark an input as a size, which keeps it on the host in both passes."""
    notes.SYMBOLIC_VALUE.set(x, [unknown()])
    return x


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.cuda.default_generators[device.index]


def keep_fused_attention(module: fx.GraphModule) -> list[UnsupportedError]:
    """Mark the attention nodes that should stay in PyTorch, and return the reason for each."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes if _is_better_fused(node)]
    for node in nodes:
        node.meta[KEEP_IN_PYTORCH] = True
    return [UnsupportedError(_REASON, source_of(node)) for node in nodes]


def _is_better_fused(node: fx.Node) -> bool:
    name = name_of(node)
    if name not in ("scaled_dot_product_attention", "multi_head_attention_forward"):
        return False
    y, *weights = tensors_of(node)
    # On a GPU, PyTorch fuses neither float64 nor a call that returns its weights.
    if y.device.type != "cuda" or y.dtype == torch.float64 or weights:
        return False
    if is_offered(Family.ATTENTION, y.dtype, y.device):
        return False
    key = example(node.kwargs.get("key") or node.args[1])  # type: ignore[arg-type]
    keys = key.shape[-2 if name.startswith("scaled") else 0]
    return y.dtype != torch.float32 or not isinstance(keys, int) or keys > _FEW_KEYS
