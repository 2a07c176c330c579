"""The commands `add-lora` and `merge-lora`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ortgrad.cli.graphs import Model


def add_lora(
    model: Model,
    rank: Annotated[int, Option(help="The rank of each update.")] = 8,
    alpha: Annotated[
        float | None, Option(help="The scale is alpha / rank. By default, the scale is 1.")
    ] = None,
    targets: Annotated[
        list[str] | None,
        Option(
            "--targets",
            metavar="NAME",
            help="A weight, a node, or a pattern such as '*.attn.*'. Repeat it for several. "
            "By default, every layer.",
        ),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="By default, MODEL.lora.onnx.", readable=False)
    ] = None,
) -> None:
    """Add LoRA adapters to an ONNX model, quantised or not. train-graph then trains only those.

    Example:

    ortgrad add-lora model.onnx --rank 4 --targets q_proj --targets v_proj -o lora.onnx
    """
    from ortgrad.display import plural
    from ortgrad.export.lora.add import add_lora
    from ortgrad.export.onnx_model.files import files_of, read_model, write_model
    from ortgrad.export.onnx_model.weights import ADAPTERS

    original = read_model(model)
    output = output or model.with_suffix(".lora.onnx")
    result = add_lora(original, rank, alpha, targets or "*")
    initializers = result.graph.initializers.items()
    sizes = [
        x.const_value.size for name, x in initializers if name.endswith(ADAPTERS) and x.const_value
    ]
    write_model(result, output, files_of(original))
    adapters = plural(len(sizes) // 2, "adapter")
    typer.echo(f"Wrote {output}, with {adapters} of {sum(sizes):,} parameters in all.")


def merge_lora(
    model: Model,
    output: Annotated[
        Path | None, Option("--output", "-o", help="By default, MODEL.merged.onnx.", readable=False)
    ] = None,
) -> None:
    """Add trained LoRA adapters into their weights. Quantised weights become floats.

    Example:

    ortgrad merge-lora tuned.onnx -o merged.onnx
    """
    from ortgrad.export.lora.merge import merge_lora
    from ortgrad.export.onnx_model.files import files_of, read_model, write_model

    original = read_model(model)
    output = output or model.with_suffix(".merged.onnx")
    write_model(merge_lora(original), output, files_of(original))
    typer.echo(f"Wrote {output}.")
