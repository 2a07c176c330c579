"""The read-only commands `doctor`, `ops` and `check`. Each exits with 1 on a fault."""

from __future__ import annotations

import dataclasses
import json
import math
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ortgrad.display import Table, plural
from ortgrad.errors import OrtgradError

Json = Annotated[bool, Option("--json", help="Print JSON instead.")]


def doctor(as_json: Json = False) -> None:
    """Show versions and providers, look for clashing installs, and train for one step."""
    from ortgrad.checking.installation import examine

    report = examine()
    rows = [*report["versions"].items(), ("providers", ", ".join(report["providers"]) or "none")]
    for device, step in report["steps"].items():
        template = "loss {loss_before:.3f} to {loss_after:.3f}, within {error:.0e} of {reference}"
        rows.append((f"step on {device}", template.format(**step) if step else "failed"))
    verdict = [f"Problem: {problem}" for problem in report["problems"]] or ["All is well."]
    text = "\n\n".join([Table(rows[0], rows[1:]).text(), *report["notes"], *verdict])
    _finish(not report["problems"], report, text, as_json)


def ops(
    model: Annotated[
        Path | None, Argument(metavar="[MODEL.onnx]", help="A model to look into.", readable=False)
    ] = None,
    as_json: Json = False,
) -> None:
    """List the ONNX operators that have a gradient, or what a model has and lacks."""
    from ortgrad.checking import coverage
    from ortgrad.export.onnx_model.files import read_model

    if model is None:
        entries = coverage.known_operators()
        listed = [
            {"domain": e.domain, "operator": e.operator, "gradient": e.gradient} for e in entries
        ]
        paragraphs = []
        for how in coverage.KINDS:
            names = [entry.name for entry in entries if entry.gradient == how]
            paragraphs.append(f"Gradient: {how} ({len(names)})\n{_indented(', '.join(names))}")
        _finish(True, {"operators": listed}, "\n\n".join(paragraphs), as_json)
        return
    loaded = read_model(model)
    entries = coverage.model_operators(loaded)
    missing = [entry.name for entry in entries if entry.gradient == coverage.MISSING]
    refusal = None if missing else coverage.refusal(loaded)
    verdict = f"Refused: {refusal}" if refusal else "Every operator that needs a gradient has one."
    if missing:
        verdict = f"{plural(len(missing), 'operator')} with no gradient: {', '.join(missing)}. "
        verdict += "Add a template with @ortgrad.register_gradient."
    cells = [(entry.name, str(entry.nodes), entry.gradient) for entry in entries]
    text = f"{Table(['operator', 'nodes>', 'gradient'], cells).text()}\n\n{verdict}"
    report = {"operators": [e._asdict() for e in entries], "missing": missing, "refusal": refusal}
    _finish(not (missing or refusal), report, text, as_json)


def check(
    model: Annotated[
        Path, Argument(metavar="MODEL.onnx", help="The model to check.", readable=False)
    ],
    wrt: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="An input or initializer. Repeat it for several. By default, every float one.",
        ),
    ] = None,
    inputs: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="npz or safetensors. Other inputs are made up.", readable=False
        ),
    ] = None,
    size: Annotated[
        list[str] | None,
        Option(metavar="NAME=N", help="A named dimension of made-up inputs. By default 2."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare a model's gradients with finite differences, and name the operator at fault."""
    from ortgrad.checking.models import check_model
    from ortgrad.export.onnx_model.files import read_model
    from ortgrad.training.data import read_arrays

    sizes = dict(map(_size, size or ()))
    result = check_model(read_model(model), read_arrays(inputs) if inputs else {}, sizes, wrt or ())
    report = dataclasses.asdict(result)
    for entry, row in zip(report["rows"], result.rows, strict=True):
        entry["ok"] = row.ok
    for entry in filter(None, (*report["rows"], report["culprit"])):
        entry["error"] = entry["error"] if math.isfinite(entry["error"]) else None
    _finish(bool(result), report, str(result), as_json)


def _finish(ok: bool, report: dict[str, Any], text: str, as_json: bool) -> None:
    typer.echo(json.dumps({"ok": ok, **report}, indent=2, allow_nan=False) if as_json else text)
    if not ok:
        raise typer.Exit(1)


def _indented(text: str) -> str:
    return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  ")


def _size(text: str) -> tuple[str, int]:
    name, _, number = text.rpartition("=")
    if not (name and number.isdecimal() and int(number)):
        raise OrtgradError(
            f"--size takes a name and a positive number, as in batch=4, not {text!r}."
        )
    return name, int(number)
