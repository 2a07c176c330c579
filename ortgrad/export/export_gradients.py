"""`export_gradients`, which writes a PyTorch module and its gradients as one ONNX file."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from onnx_ir import Value
from torch import nn

from ortgrad.errors import OrtgradError
from ortgrad.export.from_torch.signatures import named_results, named_tensors
from ortgrad.export.from_torch.tracing import DynamicAxes, Trace
from ortgrad.export.onnx_model.files import StrPath, write_model
from ortgrad.export.onnx_model.gradients import add_gradients, choose_values, warn_of_zero_gradients
from ortgrad.names import Names, listed, unknown


def export_gradients(
    module: nn.Module,
    args: Any,
    path: StrPath,
    *,
    wrt: Names = None,
    of: Names = None,
    dynamic_axes: DynamicAxes | None = None,
) -> None:
    """Write a module's outputs and gradients as one ONNX file, in standard operators.

    The file takes the tensors among `args`, under the names of `forward`'s parameters, and a
    cotangent `<name>.grad` for each name in `of`. It gives the module's outputs, each activation
    in `wrt`, and `<name>.grad` for each name in `wrt`. The module is left as it was.

    Args:
        module: the module, in the mode (training or evaluation) that the file should have.
        args: an example call: a tuple of arguments, or a dict of keyword arguments.
        path: the file to write.
        wrt: names of arguments, of parameters, or of submodules, which stand for their outputs.
            By default, every float argument.
        of: names of outputs: `output`, `output.0` and so on for a tuple, or the keys of a dict.
            By default, every float output.
        dynamic_axes: the axes whose sizes may vary, such as `{"x": {0: "batch"}}`.
    """
    trace = Trace(module, args, dynamic_axes)
    floats = [name for name, x in trace.examples.items() if x.is_floating_point()]
    wanted = floats if wrt is None else listed(wrt)
    tensors = trace.examples | trace.weights
    # A tied parameter may be asked for by any of its names.
    canonical = {id(weight): name for name, weight in trace.weights.items()}
    aliases = {
        name: canonical[id(p)] for name, p in module.named_parameters(remove_duplicate=False)
    }
    layers = {name: m for name, m in module.named_modules(remove_duplicate=False) if name}
    for name in wanted:
        if name not in tensors and name not in aliases and name not in layers:
            raise unknown(
                "wrt", name, [*tensors | aliases, *layers], "argument, parameter or submodule"
            )
    activations: dict[str, dict[str, Value]] = {}
    with trace.recording(aliases.get(name, name) for name in wanted):
        for name in wanted:
            if name in layers and name not in tensors:
                layers[name].register_forward_hook(
                    functools.partial(_record_outputs, trace, activations, name)
                )
        results = named_results(trace.call())
        outputs = {name: trace.output(name, trace.recorder.value(y)) for name, y in results.items()}
    variables: dict[str, Value] = {}
    for name in wanted:
        if name in tensors or name in aliases:
            variables[name] = trace.inputs[aliases.get(name, name)]
        elif not activations.get(name):
            raise OrtgradError(f"`wrt` has {name!r}, but no call of it returned a float tensor.")
        else:
            variables |= activations[name]
    for name, value in (item for values in activations.values() for item in values.items()):
        trace.output(name, value)
    seeds = choose_values("of", of, outputs, list(outputs.values()))
    choose_values("wrt", list(variables) or None, trace.inputs | variables, [])
    unreached = add_gradients(trace.graph, seeds, variables)
    if wrt is not None:
        warn_of_zero_gradients(unreached)
    write_model(trace.model(embedded=trace.weights), path)


def _record_outputs(
    trace: Trace, activations: dict[str, dict[str, Value]], name: str, *call: Iterable[Any]
) -> None:
    """A forward hook that records the float outputs of the submodule `name` in `activations`."""
    if name in activations:
        raise OrtgradError(
            f"`wrt` has {name!r}, which is called more than once, so it has no one output. "
            "Name a submodule that is called once, or add an nn.Identity for the purpose."
        )
    results = named_tensors(call[-1], name).items()
    activations[name] = {key: trace.recorder.mark(y) for key, y in results if y.is_floating_point()}
