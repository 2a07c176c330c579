"""`TrainStep`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.optim import Optimizer

from ortgrad.capture import nodes as kinds
from ortgrad.capture.partition import Partition, partition
from ortgrad.capture.piece import Piece
from ortgrad.engine.observer import Observer
from ortgrad.engine.options import Options
from ortgrad.errors import OrtgradError, Source, UnsupportedError
from ortgrad.export.calls import loss_of
from ortgrad.module.backend import Backend
from ortgrad.module.compiled import CompiledCall
from ortgrad.module.fallback import Policy
from ortgrad.module.report import Report
from ortgrad.module.step_runner import StepRunner, Updater
from ortgrad.optim.rules import check_max_norm
from ortgrad.optim.torch_optimizers import check_optimizer
from ortgrad.private_names import Feature, require

_REMEDY = "TrainStep needs the whole model as one graph. ORTModule leaves such parts to PyTorch."


class TrainStep:
    """Forward, backward and the optimizer's update as one ONNX Runtime graph.

    `loss = step(*batch)` does what `optimizer.zero_grad()`, `module(*batch).backward()` and
    `optimizer.step()` do, but never reads or sets a `.grad`. It updates the module's parameters and
    the optimizer's state in place, so schedulers and checkpoints work as ever.

    Args:
        module: a module that returns its loss: alone, first in a tuple, or under the name `loss`.
        optimizer: a `torch.optim` SGD, Adam or AdamW.
        max_grad_norm: clip gradients to this total norm, as `clip_grad_norm_` does.
        kernels: as for `ORTModule`.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        *,
        max_grad_norm: float | None = None,
        kernels: Literal["generated", "standard"] = "generated",
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"TrainStep takes a torch.nn.Module, not {type(module).__name__}")
        require(Feature.TRAIN_STEP, "TrainStep")
        check_optimizer(optimizer)
        check_max_norm(max_grad_norm)
        for layer in module.modules():
            shared = isinstance(layer, nn.parallel.DistributedDataParallel)
            if shared or type(layer).__module__.startswith("torch.distributed"):
                reason = "one graph cannot share gradients between processes"
                raise UnsupportedError(reason, Source(type(layer).__name__), "Use ORTModule.")
        self._forward, self._updater = Forward(module), Updater(optimizer, max_grad_norm)
        self._backend = _StepBackend(Options(fallback="never", kernels=kernels), self._updater)
        self._compiled = CompiledCall(self._backend.policy, self._backend)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """Train on one batch, and return its loss from before the update."""
        if not torch.is_grad_enabled():
            raise OrtgradError(
                "TrainStep trains, but gradients are off. To evaluate, call the module."
            )
        steps = self._updater.steps
        loss = self._compiled(self._forward, args, kwargs)
        if self._updater.steps == steps:
            raise OrtgradError("TrainStep made no update: compilation is off, or it met no tensor.")
        return loss

    def report(
        self,
        *,
        profile: Callable[[], object] | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> Report:
        """As `ORTModule.report`. Each step is one graph, which counts as the forward one."""
        return self._backend.report(profile, trace)

    def __reduce__(self) -> Any:
        clip, kernels = self._updater.max_grad_norm, self._backend.options.kernels
        make = functools.partial(TrainStep, max_grad_norm=clip, kernels=kernels)
        return make, (self._forward.module, self._updater.optimizer)


class Forward:
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        return loss_of(self.module(*args, **kwargs)).sum()  # The graph's last sum marks the loss.


class _Refusal(Policy):
    def fall_back(self, error: UnsupportedError, work: int = 0) -> NoReturn:
        raise UnsupportedError(
            error.reason, error.source, f"{error.remedy} {_REMEDY}".lstrip()
        ) from None


class _StepBackend(Backend):
    def __init__(self, options: Options, updater: Updater) -> None:
        super().__init__(options)
        self.policy, self._updater = _Refusal("never"), updater

    def _partition(self, module: fx.GraphModule, fake_mode: Any, observer: Observer) -> Partition:
        loss = _detach_outputs(module.graph)
        runners: list[StepRunner] = []

        def compiler(piece: Piece) -> StepRunner:
            runners.append(StepRunner(piece, self._updater, observer))
            return runners[-1]

        result = partition(module, fake_mode, compiler)
        if problem := _obstacle(result, module):
            self.policy.fall_back(problem)
        piece = runners[0].piece
        runners[0].loss = piece.returns[piece.results.index(loss)].position - len(piece.tensors)
        return result

    def close(self) -> None:
        """Dynamo's caches outlive the step, and must not keep the optimizer."""
        super().close()
        del self._updater


def _detach_outputs(graph: fx.Graph) -> fx.Node:
    """Return the loss's node. With no result left to autograd, the graph need not be cut."""
    output = graph.output_node()
    loss = next(node for node in reversed(graph.nodes) if node.target == "sum")
    twins = {}
    for node in filter(kinds.requires_grad, output.all_input_nodes):
        if node.op != "placeholder":
            with graph.inserting_before(output):
                twins[node] = twin = graph.call_method("detach", (node,))
            twin.meta.update(node.meta, example_value=kinds.example(node).detach())
            output.replace_input_with(node, twin)
    return twins.get(loss, loss)


def _obstacle(result: Partition, module: fx.GraphModule) -> UnsupportedError | None:
    if result.fallbacks:
        return result.fallbacks[0]
    inside = {node for piece in result.pieces for node in piece.nodes}
    for node in (node for node in module.graph.nodes if node.op.startswith("call_")):
        # Dynamo passes a Python float that varies as a tensor, and reads it with `item`.
        number = kinds.name_of(node) == "item" and node.all_input_nodes[0].op == "placeholder"
        if node not in inside and kinds.touches_tensors(node) and not number:
            return UnsupportedError("it needs Python or autograd", kinds.source_of(node))
    if len(result.pieces) != 1:
        return UnsupportedError("its graph is cut in parts", Source("the module"))
    return None
