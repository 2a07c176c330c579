"""Building the training and evaluation graphs of a PyTorch module."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from onnx_ir import Value
from torch import Tensor, nn
from torch.optim import Optimizer

from ortgrad.capture.object_walk import changed_leaves, named_leaves
from ortgrad.capture.recorder import WRAPPER_REMEDY
from ortgrad.errors import OrtgradError, Source, UnsupportedError
from ortgrad.export.folder.update import Group, TrainedWeight, add_update
from ortgrad.export.folder.writing import FolderContents
from ortgrad.export.from_torch.signatures import bind, loss_of, named_inputs, named_results
from ortgrad.export.from_torch.traced_optimizer import master_step
from ortgrad.export.from_torch.tracing import DynamicAxes, Trace, as_onnx, weights_of
from ortgrad.graph import walk
from ortgrad.graph.values import dtype, same_shape
from ortgrad.optim.aliasing import overlapping
from ortgrad.optim.hyperparameters import Rule
from ortgrad.optim.torch_optimizers import check_optimizer, has_rule, listed_optimizers, steps_done
from ortgrad.passes.simplify import simplify

_AS_BUFFER = "Keep it in a buffer (`register_buffer`), which becomes part of the state."


def training_models(
    module: nn.Module,
    args: Any,
    optimizer: Any,
    max_grad_norm: float | None,
    dynamic_axes: DynamicAxes | None,
    embed_frozen: bool,
) -> FolderContents:
    examples = named_inputs(bind(module, args))
    groups = [group for each in listed_optimizers(optimizer) for group in _groups(module, each)]
    if not any(group.weights for group in groups):
        raise OrtgradError("There is nothing to train: every parameter of the optimizer is frozen.")
    if dynamic_axes is None:
        # Try a dynamic batch size first. An error with another cause is raised again below.
        with contextlib.suppress(Exception):
            return _models(module, args, groups, max_grad_norm, _batch_axes(examples), embed_frozen)
    return _models(module, args, groups, max_grad_norm, dynamic_axes, embed_frozen)


def _batch_axes(examples: dict[str, Tensor]) -> DynamicAxes:
    """Make axis 0 dynamic in each argument that is as long as the first."""
    lengths = {name: len(x) for name, x in examples.items() if x.dim()}
    first = next(iter(lengths.values()), None)
    return {name: {0: "batch"} for name, length in lengths.items() if length == first}


def _groups(module: nn.Module, optimizer: Optimizer) -> list[Group]:
    check_optimizer(optimizer)
    names = {weight: name for name, weight in weights_of(module).items()}
    traced = None if has_rule(optimizer) else master_step(optimizer, names)
    groups = []
    for settings in optimizer.param_groups:
        members, slots = [], () if traced else Rule.of(settings).slots
        for p in (p for p in settings["params"] if p.requires_grad):
            if p not in names:
                raise OrtgradError(
                    f"The optimizer has a tensor of shape {list(p.shape)} that is not one of the "
                    "module's parameters. Build it from `module.parameters()`."
                )
            state = optimizer.state.get(p, {})
            data = {s: as_onnx(state[s]).numpy() for s in slots if state.get(s) is not None}
            members.append(TrainedWeight(names.pop(p), steps_done(state), data))
        groups.append(Group(settings, members, traced))
    return groups


def _models(
    module: nn.Module,
    args: Any,
    groups: list[Group],
    max_grad_norm: float | None,
    axes: DynamicAxes | None,
    embed_frozen: bool,
) -> FolderContents:
    train = Trace(module, args, axes)
    with train.recording(wanted=()):
        before = named_leaves(module)
        _output_loss(train, train.call())
        edits = _edits(train)
        for name, value in edits.items():
            train.output(f"{name}.next", value)
        _refuse_hidden_state(train, before)
    simplify(train.graph)
    state = add_update(train.graph, groups, max_grad_norm)

    evaluation = _evaluation(module, args, axes)
    trained = {weight.name for group in groups for weight in group.weights}
    kept = {*(() if embed_frozen else module.state_dict()), *edits, *trained}
    embedded = [name for name in train.weights if name not in kept]
    weights = {name: as_onnx(x).numpy() for name, x in train.weights.items() if name in kept}
    return FolderContents(train.model(embedded), evaluation.model(embedded), weights | state)


def _output_loss(trace: Trace, result: Any) -> Tensor:
    loss = loss_of(result)
    trace.output("loss", trace.recorder.op.reshape(trace.recorder.value(loss), []))
    return loss


def _evaluation(module: nn.Module, args: Any, axes: DynamicAxes | None) -> Trace:
    trace, loss = Trace(module, args, axes), None
    with trace.recording(wanted=()), torch.no_grad():
        module.eval()
        result = trace.call()
        with contextlib.suppress(OrtgradError):  # In evaluation mode, it may return no loss.
            loss = _output_loss(trace, result)
        for name, y in named_results(result).items():
            if y is not loss:
                trace.output(name, trace.recorder.value(y))
    return trace


def _edits(trace: Trace) -> dict[str, Value]:
    """The new value of each weight that the call has edited or replaced."""
    recorder, edits = trace.recorder, {}
    for name, old in trace.weights.items():
        path, _, attribute = name.rpartition(".")
        new = getattr(trace.module.get_submodule(path), attribute, None)
        if new is old and not recorder.view(recorder.lift(old)).memory.edits:
            continue
        start, value = trace.inputs[name], recorder.value(new) if isinstance(new, Tensor) else None
        if value is None or dtype(value) != dtype(start) or not same_shape(value, start):
            reason = "forward changes its shape or its type"
            raise UnsupportedError(reason, Source(f"the buffer {name!r}"), WRAPPER_REMEDY)
        edits[name] = value
    return edits


def _refuse_hidden_state(trace: Trace, before: dict[str, Any]) -> None:
    """Refuse state outside parameters and buffers, which a file cannot keep between steps."""
    recorder, module = trace.recorder, trace.module
    constants = {
        f"a tensor of shape {list(x.shape)} ({i})": x
        for i, x in enumerate(trace.constants().values())
    }
    if pair := overlapping(trace.weights | constants):
        raise UnsupportedError(f"{pair[0]} and {pair[1]} share memory", remedy=WRAPPER_REMEDY)
    after = named_leaves(module)
    paths = {id(x): path for path, x in before.items() if isinstance(x, Tensor)}
    for x in trace.constants().values():
        where = Source(f"the tensor {paths.get(id(x), f'of shape {list(x.shape)}')}")
        if x.grad_fn is not None:
            raise UnsupportedError("autograd computed it outside forward", where, WRAPPER_REMEDY)
        if recorder.view(recorder.lift(x)).memory.edits:
            raise UnsupportedError("forward edits it, but it is no buffer", where, _AS_BUFFER)
    weights = set(map(id, trace.weights.values()))
    changes = changed_leaves(before, after)
    changes = {path: x for path, x in changes.items() if id(before.get(path)) not in weights}
    if not changes:
        return
    # Storing a result on the module is harmless, unless forward reads it again. A second call shows
    # whether it does.
    stored = {
        recorder.view(recorder.lift(x)).memory: path
        for path, x in changes.items()
        if isinstance(x, Tensor) and id(x) not in weights
    }
    varying = {*trace.inputs.values(), *recorder.op.draws}
    carried = {
        memory: path
        for memory, path in stored.items()
        if isinstance(before.get(path), Tensor) or _reads_any(memory.value, varying)
    }
    recorder.touched.clear()
    trace.call()
    changed_again = changed_leaves(after, named_leaves(module))
    counters = [path for path in changes if isinstance(changed_again.get(path), int | float | str)]
    if faults := counters + [carried[memory] for memory in carried if memory in recorder.touched]:
        reason = "forward carries it from one call to the next"
        raise UnsupportedError(reason, Source(f"the attribute {faults[0]!r}"), _AS_BUFFER)


def _reads_any(value: Value, inputs: set[Value]) -> bool:
    read = (x for node in walk.ancestors([value]) for x in walk.operands(node))
    return value in inputs or not inputs.isdisjoint(read)
