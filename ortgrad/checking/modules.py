"""`check`, which compares a module in ONNX Runtime with the same module in eager PyTorch."""

from __future__ import annotations

from typing import Any

from torch import nn

from ortgrad.checking.comparison import Comparison
from ortgrad.checking.kernel_search import KernelSearch
from ortgrad.checking.operator_search import OperatorSearch
from ortgrad.checking.repeated_step import RepeatedStep
from ortgrad.checking.result import STANDARD_KERNELS_HINT, CheckResult
from ortgrad.engine import progress
from ortgrad.engine.options import Options
from ortgrad.errors import OrtgradError
from ortgrad.module.wrapper import ORTModule
from ortgrad.private_names import Feature, require


def check(module: nn.Module, /, *args: Any, **kwargs: Any) -> CheckResult:
    """Run one forward and backward pass in ONNX Runtime and in eager PyTorch, and compare them.

    It compares the outputs, the gradients for random cotangents, the buffers, and any other tensor
    that the call changes. Dropout gets the same masks on both sides. The module, its gradients,
    the arguments and the random generators are left as they were.

    Args:
        module: a module, or an `ORTModule`, whose own options and compiled graphs are then used.
        *args: what to call it with. A tensor that requires a gradient has that compared too.
        **kwargs: likewise.

    Returns:
        A result that is true if the two agree. If not, it names the first operator that differs,
        and the generated kernel if that is at fault.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"check takes a torch.nn.Module, not {type(module).__name__}")
    require(Feature.CHECK, "check")
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise OrtgradError("The module has lazy parameters. Call it once before you check it.")
    wrapper = module if isinstance(module, ORTModule) else ORTModule(module)
    step = RepeatedStep(wrapper.module, args, kwargs)
    step.expected  # noqa: B018  Run eager first, so that a bad call raises its usual error.
    actual = step.run(lambda _, args, kwargs: wrapper._forward(*args, **kwargs))
    comparison = Comparison(step, actual)
    report, options = wrapper.report(), wrapper._backend.options
    notes = [f"In PyTorch on both sides: {left}" for left in report.fallbacks]
    if not any(row.kind == "gradient" for row in comparison.rows):
        notes.append("No gradient was compared, since no output has one.")
    search = OperatorSearch(step, options)
    comparison.allow_for_rounding()
    if not comparison.is_close():
        with progress.showing("looking for the operator that differs"):
            has_kernels = any(graph.kernels for graph in report.graphs)
            notes += _explain(comparison, search, step, options if has_kernels else None)
    return CheckResult(tuple(comparison.rows), search.culprit, tuple(notes))


def _explain(
    comparison: Comparison, search: OperatorSearch, step: RepeatedStep, generated: Options | None
) -> list[str]:
    """Look for the cause of a difference, set `search.culprit`, and return notes for the user.

    `generated` is the wrapper's options if it has generated kernels, and None otherwise.
    """
    captured = Comparison(step, search.try_operators())
    comparison.allow_for_rounding(search.precision)
    is_within_noise = comparison.agrees()
    if is_within_noise and not search.culprit:
        return []

    def passes(other: Comparison) -> bool:
        other.allow_for_rounding(search.precision)
        return other.is_close() if is_within_noise else other.agrees()

    if generated and (kernels := KernelSearch(step, generated, passes)).standard_passes():
        culprit = kernels.culprit()
        search.culprit = culprit or search.culprit
        return [] if culprit else [STANDARD_KERNELS_HINT]
    if search.culprit:
        return []
    if not Comparison(step, step.run_eagerly()).agrees():
        return ["Eager itself differs from call to call, so something in it cannot be repeated."]
    captured.allow_for_rounding(search.precision)
    if not captured.agrees():
        return [
            "The captured graph differs even in PyTorch. Look for code that asks "
            "torch.compiler.is_compiling()."
        ]
    search.try_combinations()
    if search.culprit:
        return ["It agrees by itself, and differs only together with the operators before it."]
    return ["No operator differs in a graph of these very sizes."]
