"""Running the same forward and backward pass several times, each time from the same state."""

from __future__ import annotations

import contextlib
import functools
import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ortgrad import torch_internals as internals
from ortgrad.capture.object_walk import PLAIN, named_parts
from ortgrad.capture.snapshot import Snapshot, global_generators, identical, is_dense
from ortgrad.capture.translations.random import eager_masks
from ortgrad.module.compiled_call import Args, Kwargs, call_module, without_wrappers
from ortgrad.torch_internals import pytree

Key = tuple[str, str]  # A kind and a name.
Outcome = dict[Key, Any]  # Everything that a step produces or changes.
Caller = Callable[[Any, Args, Kwargs], Any]
GLOBAL = "a global tensor"


class RepeatedStep:
    """A step to run many times. Each run restores the module, arguments and random generators."""

    def __init__(self, module: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        self.module, self._call_arguments = module, (args, kwargs)
        self._snapshot = Snapshot((module, args, kwargs, global_generators()))

    @functools.cached_property
    def expected(self) -> Outcome:
        return self.run_eagerly()

    def run(self, call: Caller, perturbation: float = 0) -> Outcome:
        """Run the step through `call(module, args, kwargs)`, with the dropout masks of eager mode.

        `perturbation` first changes each float by up to that fraction of itself, as rounding might.
        """
        torch.clear_autocast_cache()  # The cache would reuse an earlier run's casts of the weights.
        try:
            for saved in self._snapshot.tensors.values() if perturbation else ():
                if type(saved.memory) is Tensor:
                    saved.tensor.data = _perturbed(saved.memory, perturbation)
            with eager_masks(), _unfused_dropout():
                return self._run_once(call, perturbation)
        finally:
            self._snapshot.restore()
            torch.clear_autocast_cache()

    def run_eagerly(self, perturbation: float = 0) -> Outcome:
        with without_wrappers():
            return self.run(call_module, perturbation)

    def _run_once(self, call: Caller, perturbation: float) -> Outcome:
        args, kwargs, originals, leaves = self._arguments()
        names: dict[Tensor, str] = {}
        histories = {}
        for name, x in self._state(args, kwargs):
            histories[x] = x.grad_fn
            if x.requires_grad and (x.is_leaf or x in leaves):
                names.setdefault(leaves.get(x, x), name)
        results = {
            ("output", name.removeprefix("output").lstrip(".")): y
            for name, y in named_parts(call(self.module, args, kwargs), "output")
            if is_dense(y) or isinstance(y, PLAIN)
        }
        outcome = {key: _copy(y) for key, y in results.items()}
        buffers = set(self.module.buffers()) if isinstance(self.module, nn.Module) else set()
        for name, x in self._state(args, kwargs):
            key = "buffer" if x in buffers else "state", name
            saved = self._snapshot.tensors.get(id(originals.get(x, x)))
            unchanged = saved is not None and identical(x, saved.value)
            outcome[key] = saved.value if saved and unchanged else _copy(x)
            # This is an auxiliary loss or an edited argument.
            if x.grad_fn is not histories.get(x):
                results[key] = x
        seeds = [
            (y, _cotangent(y, key, perturbation)) for key, y in results.items() if _requires_grad(y)
        ]
        return outcome | {("gradient", n): d for n, d in _gradients(seeds, names).items()}

    def _arguments(self) -> tuple[Args, Kwargs, dict[Tensor, Tensor], dict[Tensor, Tensor]]:
        """Detach the arguments from their autograd history.

        Also returns two maps from each new tensor: to its original, and to its new leaf.
        """
        copies: dict[Tensor, Tensor] = {}
        leaves: dict[Tensor, Tensor] = {}

        def cut(x: Tensor) -> Tensor:
            if x not in copies and not isinstance(x, nn.Parameter):
                leaf = x.detach().requires_grad_(x.requires_grad)
                with torch.enable_grad():
                    copies[x] = leaf if x.is_leaf else leaf.clone()
                leaves[copies[x]] = leaf
            return copies.get(x, x)

        args, kwargs = pytree.tree_map_only(Tensor, cut, self._call_arguments)
        return args, kwargs, {copy: x for x, copy in copies.items()}, leaves

    def _state(self, args: Args, kwargs: Kwargs) -> Iterator[tuple[str, Tensor]]:
        """The tensors of the module, and those of the arguments under their names in `forward`."""
        try:
            signature = inspect.signature(getattr(self.module, "forward", self.module))
            named = dict(signature.bind(*args, **kwargs).arguments)
        except (TypeError, ValueError):
            named = {"args": args, **kwargs}
        parts = [("", self.module), *((f"argument {name}", x) for name, x in named.items())]
        return ((n, x) for name, part in parts for n, x in named_parts(part, name) if is_dense(x))


def _copy(y: Any) -> Any:
    return y.detach().clone() if isinstance(y, Tensor) else y


def _requires_grad(y: Any) -> bool:
    return isinstance(y, Tensor) and y.requires_grad


def _cotangent(y: Tensor, key: Key, perturbation: float) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    drawn = torch.randn(y.shape, generator=generator, device="cpu")
    return _perturbed(drawn.to(y.device, y.dtype), perturbation)


def _perturbed(x: Tensor, fraction: float) -> Tensor:
    """Perturb `x`. Equal values stay equal and multiples of 0.5 stay, to keep ties and bounds."""
    if not (fraction and x.is_floating_point()):
        return x
    wide = x.double()
    moved = wide * (
        1 + fraction * torch.sin(wide.frexp().mantissa.abs() * 1e7 / abs(fraction) ** 0.5)
    )
    return torch.where((2 * wide).frac().abs() > 0, moved, wide).to(x.dtype)


def _gradients(seeds: list[tuple[Tensor, Tensor]], names: dict[Tensor, str]) -> dict[str, Any]:
    """Compute the gradients with `backward`, since `grad` fails on a reentrant checkpoint."""
    outputs = [y for y, _ in seeds]
    for leaf in _leaves(outputs):
        names.setdefault(leaf, f"{GLOBAL} of shape {list(leaf.shape)} ({id(leaf):#x})")
    # Disable gradient hooks: one may run an optimizer, whose state could not be restored.
    before = [(x, x.grad, dict(internals.accumulation_hooks(x))) for x in names]
    try:
        for x in names:
            x.grad = None
            internals.accumulation_hooks(x).clear()
        if seeds:  # The graph may include nodes that the caller still needs.
            torch.autograd.backward(outputs, [dy for _, dy in seeds], retain_graph=True)
        return {name: x.grad if x.grad is None else x.grad.to_dense() for x, name in names.items()}
    finally:
        for x, grad, hooks in before:
            x.grad = grad
            internals.accumulation_hooks(x).update(hooks)


def _leaves(outputs: Iterable[Tensor]) -> Iterator[Tensor]:
    pending: list[Any] = [y.grad_fn for y in outputs]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


@contextlib.contextmanager
def _unfused_dropout() -> Iterator[None]:
    """Turn off fused attention and cuDNN on CUDA, whose dropout masks cannot be reproduced."""
    with contextlib.ExitStack() as stack:
        if torch.cuda.is_initialized():
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield
