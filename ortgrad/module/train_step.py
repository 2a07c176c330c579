"""`TrainStep`, and the Dynamo backend that compiles its whole step."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ortgrad.capture import nodes as kinds
from ortgrad.capture.checkpoints import checkpoint
from ortgrad.capture.data_sizes import count_first, is_counted
from ortgrad.capture.partition import Partition, partition
from ortgrad.capture.piece import Piece
from ortgrad.engine.compilation import Compilation
from ortgrad.engine.options import Options
from ortgrad.errors import OrtgradError, Source, UnsupportedError
from ortgrad.export.from_torch.signatures import loss_of
from ortgrad.module import accelerate_support, ddp_support
from ortgrad.module.accumulation import Accumulation
from ortgrad.module.backend import Backend
from ortgrad.module.compiled_call import CompiledCall
from ortgrad.module.fallback import Policy
from ortgrad.module.report import Report
from ortgrad.module.step_runner import Job, StepRunner
from ortgrad.module.updates import Updates
from ortgrad.optim.hyperparameters import check_max_norm
from ortgrad.optim.torch_optimizers import listed_optimizers
from ortgrad.private_names import Feature, require

_REMEDY = "TrainStep needs the whole model as one graph. ORTModule leaves such parts to PyTorch."


class TrainStep:
    """Forward, backward and the optimizer's update in ONNX Runtime.

    `loss = step(*batch)` does what `optimizer.zero_grad()`, `module(*batch).backward()` and
    `optimizer.step()` do, but leaves each `.grad` as it was. It updates the module's parameters and
    the optimizer's state in place, so schedulers and checkpoints work as usual.

    Args:
        module: a module that returns its loss: alone, first in a tuple, or under the name `loss`.
            To train in several processes, give it inside `DistributedDataParallel`.
        optimizer: a `torch.optim.Optimizer`, or a list of them for different parameters.
            Accelerate may have prepared it.
        max_grad_norm: clip gradients to this total norm, as `clip_grad_norm_` does.
        accumulate: the number of calls in each update, which uses the mean of their gradients.
        return_outputs: return all that the module returns, in place of the loss alone.
        scaler: a `torch.amp.GradScaler`. The step scales, unscales, skips and updates through it.
        kernels: as for `ORTModule`.

    Attributes:
        updated: whether the last call changed the weights, in which case a scheduler should step.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        max_grad_norm: float | None = None,
        accumulate: int = 1,
        return_outputs: bool = False,
        scaler: GradScaler | None = None,
        kernels: Literal["generated", "standard"] = "generated",
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"TrainStep takes a torch.nn.Module, not {type(module).__name__}")
        if not isinstance(return_outputs, bool):
            raise TypeError(f"return_outputs must be True or False, not {return_outputs!r}")
        require(Feature.TRAIN_STEP, "TrainStep")
        check_max_norm(max_grad_norm)
        self._module, self._optimizers = module, listed_optimizers(optimizer)
        self._accelerated = list(filter(accelerate_support.is_accelerated, self._optimizers))
        self._forward = Forward(ddp_support.replica(module), return_outputs)
        self._distributed = self._forward.module is not module
        self._updates = Updates(
            list(map(accelerate_support.unwrap, self._optimizers)), max_grad_norm
        )
        self._accumulation = Accumulation(_choose_scaler(scaler, self._accelerated))
        self._accumulate, self.updated = 1, False
        self.accumulate = accumulate
        self._job = Job(self._updates, self._accumulation)
        options = Options(fallback="never", kernels=kernels)
        self._backend = _StepBackend(options, self._job, self._distributed)
        self._compiled = CompiledCall(self._backend.policy, self._backend)

    @property
    def accumulate(self) -> int:
        """The number of calls in each update. It can change after one, as at an epoch's end."""
        return self._accumulate

    @accumulate.setter
    def accumulate(self, count: int) -> None:
        if not isinstance(count, int) or isinstance(count, bool) or count < 1:
            raise OrtgradError(f"`accumulate` must be a positive integer, not {count!r}.")
        if self._accumulation.batches and count != self._accumulate:
            raise OrtgradError(
                f"`accumulate` cannot change before the next update: {self._accumulation.batches} "
                f"of {self._accumulate} batches have been added."
            )
        self._accumulate = count

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Train on one batch. Returns its loss or its outputs, from before the update."""
        if not torch.is_grad_enabled():
            raise OrtgradError(
                "TrainStep trains, but gradients are off. To evaluate, call the module."
            )
        job, accumulation = self._job, self._accumulation
        length, last = self._accumulate, accumulation.batches + 1 >= self._accumulate
        if self._accelerated:
            length, last = accelerate_support.accumulation_plan(self._accelerated[0], length, last)
        can_fuse = last and length == 1 and not (accumulation.batches or accumulation.scaler)
        job.update, accumulation.length = self._updates.fused if can_fuse else None, length
        job.compilation, job.differentiated, self.updated = None, False, False
        if not job.update:
            self._updates.check()
        if self._distributed:
            loss, *outputs = self._run_distributed(args, kwargs, last)
        else:
            loss, *outputs = self._run_locally(args, kwargs)
        if job.update and job.differentiated:
            self.updated = True
        elif last:
            self._update()
        return outputs[0] if outputs else loss

    def _run(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        results = self._compiled(self._forward, args, kwargs)
        if self._job.compilation is None:
            raise OrtgradError("TrainStep made no update: compilation is off, or it met no tensor.")
        return results

    def _run_locally(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        loss, *outputs = results = self._run(*args, **kwargs)
        if self._job.differentiated:
            return results
        trained = self._updates.parameters()
        with self._accumulation.as_grad([*self._module.parameters(), *trained]):
            self._accumulation.backward(loss, trained)
        return loss.detach(), *outputs

    def _run_distributed(self, args: Any, kwargs: Any, last: bool) -> tuple[Any, ...]:
        ddp: Any = self._module
        trained = self._updates.parameters()
        with (
            self._accumulation.as_grad([*ddp.parameters(), *trained]),
            # If Accelerate does the accumulation, it has already called `no_sync`.
            ddp_support.redirected(ddp, self._run, sync=last or self._accumulate == 1),
        ):
            loss, *outputs = ddp(*args, **kwargs)
            self._accumulation.backward(loss, trained)
        return loss.detach(), *outputs

    def _update(self) -> None:
        assert self._job.compilation is not None
        taken = self._updates.apply(self._accumulation, self._job.compilation)
        self.updated = any(taken)
        for optimizer, stepped in zip(self._optimizers, taken, strict=True):
            if self._accumulation.scaler and accelerate_support.is_accelerated(optimizer):
                accelerate_support.record_step(optimizer, skipped=not stepped)

    def report(
        self,
        *,
        profile: Callable[[], object] | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> Report:
        """As `ORTModule.report`. An update, or a whole step, counts as a forward graph."""
        return self._backend.report(profile, trace)

    def __reduce__(self) -> Any:
        settings: dict[str, Any] = {
            "max_grad_norm": self._updates.max_grad_norm,
            "accumulate": self._accumulate,
            "return_outputs": self._forward.returns_outputs,
            "kernels": self._backend.options.kernels,
        }
        accumulation = self._accumulation
        state = accumulation.scaler, accumulation.batches, list(accumulation.sums.items())
        return functools.partial(TrainStep, **settings), (self._module, self._optimizers), state

    def __setstate__(self, state: tuple[Any, int, list[tuple[Tensor, Tensor]]]) -> None:
        accumulation = self._accumulation
        accumulation.scaler, accumulation.batches, accumulation.sums = (
            state[0],
            state[1],
            dict(state[2]),
        )


def _choose_scaler(given: GradScaler | None, accelerated: Sequence[Any]) -> GradScaler | None:
    if not (given is None or isinstance(given, GradScaler)):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(given).__name__}")
    scalers = [x for x in {given, *(x.scaler for x in accelerated)} if x and x.is_enabled()]
    if len(scalers) > 1:
        raise OrtgradError("The Accelerator has a scaler of its own. Leave `scaler` out.")
    return scalers[0] if scalers else None


class Forward:
    """The function that Dynamo captures: the module's call, with the loss as its first result."""

    def __init__(self, module: nn.Module, returns_outputs: bool) -> None:
        self.module, self.returns_outputs = module, returns_outputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        result = self.module(*args, **kwargs)
        loss = loss_of(result).sum()  # The backend finds the loss as the graph's last sum.
        return (loss, result) if self.returns_outputs else (loss,)


class _NoFallback(Policy):
    def fall_back(self, error: UnsupportedError, work: int = 0) -> NoReturn:
        raise UnsupportedError(
            error.reason, error.source, f"{error.remedy} {_REMEDY}".lstrip()
        ) from None


class _StepBackend(Backend):
    def __init__(self, options: Options, job: Job, distributed: bool) -> None:
        super().__init__(options)
        self.policy, self._job, self._distributed = _NoFallback("never"), job, distributed

    def __call__(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        function, number = super().__call__(module, examples), len(self.graphs) - 1

        def call(*args: Any) -> Any:
            results = function(*args)
            self._job.compilation = self.graphs[number]
            return results

        return call

    def _partition(
        self, module: fx.GraphModule, fake_mode: Any, compilation: Compilation
    ) -> Partition:
        loss = next(node for node in reversed(module.graph.nodes) if node.target == "sum")
        # These cases go through autograd: a checkpoint needs it to free its tensors, and DDP to
        # send gradients as they are computed. A size that depends on the data cuts the graph too.
        count_first(module)
        cuts = (node.target is checkpoint or is_counted(node) for node in module.graph.nodes)
        if self._distributed or any(cuts):
            _detach_outputs(module.graph, keep=loss)
            return super()._partition(module, fake_mode, compilation)
        loss = _detach_outputs(module.graph).get(loss, loss)
        runners: list[StepRunner] = []

        def compiler(piece: Piece) -> StepRunner:
            runners.append(StepRunner(piece, self._job, compilation))
            return runners[-1]

        result = partition(module, fake_mode, compiler)
        if problem := _obstacle(result, module):
            self.policy.fall_back(problem)
        piece = runners[0].piece
        runners[0].loss = piece.returns[piece.results.index(loss)].position - len(piece.tensors)
        return result

    def close(self) -> None:
        """Drop the job, so that Dynamo's caches do not keep the optimizer alive."""
        super().close()
        del self._job


def _detach_outputs(graph: fx.Graph, keep: fx.Node | None = None) -> dict[fx.Node, fx.Node]:
    """Detach the graph's outputs, except `keep`. Returns the new node for each.

    The graph need not be cut at an output that autograd cannot see.
    """
    output, detached = graph.output_node(), {}
    for node in filter(kinds.requires_grad, output.all_input_nodes):
        if node.op != "placeholder" and node is not keep:
            with graph.inserting_before(output):
                detached[node] = alias = graph.call_method("detach", (node,))
            alias.meta.update(node.meta, example_value=kinds.example(node).detach())
            output.replace_input_with(node, alias)
    return detached


def _obstacle(result: Partition, module: fx.GraphModule) -> UnsupportedError | None:
    """Why the graph cannot run as one piece, if it cannot."""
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
