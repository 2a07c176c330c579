"""The commands `grad`, `train-graph` and `load-state`, which write ONNX files."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

Model = Annotated[Path, Argument(metavar="MODEL.onnx", help="The model to read.", readable=False)]


def _names(text: str) -> typer.models.OptionInfo:
    return Option(metavar="NAME", help=f"{text} Repeat it for several.", show_default=False)


def _output(text: str) -> typer.models.OptionInfo:
    return Option("--output", "-o", help=text, show_default=False, readable=False)


def grad(
    model: Model,
    of: Annotated[
        list[str] | None, _names("A value to differentiate. By default, every float output.")
    ] = None,
    wrt: Annotated[
        list[str] | None,
        _names("An input, initializer or inner value. By default, every float input."),
    ] = None,
    output: Annotated[Path | None, _output("By default, MODEL.grad.onnx.")] = None,
) -> None:
    """Add gradients to an ONNX model.

    The result takes NAME.grad for each --of, and gives NAME.grad for each --wrt. Example:

    ortgrad grad model.onnx --of logits --wrt image -o saliency.onnx
    """
    from ortgrad.export.differentiate import differentiate
    from ortgrad.export.onnx_model.files import files_of, read_model, write_model
    from ortgrad.names import quoted

    original = read_model(model)
    output = output or model.with_suffix(".grad.onnx")
    result = differentiate(original, of=of or None, wrt=wrt or None)
    write_model(result, output, files_of(original))
    takes = quoted(x.name for x in result.graph.inputs[len(original.graph.inputs) :])
    gives = quoted(y.name for y in result.graph.outputs[len(original.graph.outputs) :])
    typer.echo(f"Wrote {output}, which also takes {takes}, and gives {gives}.")


def train_graph(
    model: Model,
    loss: Annotated[
        str | None,
        Option(
            help="cross-entropy, cross-entropy-with-probabilities, causal-lm, mse, l1, bce, "
            "bce-with-logits, or LOSS.onnx. Without it, --of is the loss."
        ),
    ] = None,
    of: Annotated[
        str | None,
        Option(metavar="NAME", help="The output to take the loss of, if there are several."),
    ] = None,
    wrt: Annotated[
        list[str] | None,
        _names("An initializer to train, or a pattern such as 'head.*'. By default, every weight."),
    ] = None,
    class_axis: Annotated[
        int | None, Option(help="The axis of the classes, if the output has over two.")
    ] = None,
    optimizer: Annotated[
        str, Option(help="A name from torch.optim, such as sgd, adamw or rmsprop.")
    ] = "adamw",
    lr: Annotated[float, Option(help="The first learning rate. The host can change it.")] = 1e-3,
    weight_decay: Annotated[float | None, Option(help="By default, as in torch.optim.")] = None,
    momentum: Annotated[float | None, Option(help="For sgd, rmsprop and muon.")] = None,
    nesterov: Annotated[bool, Option("--nesterov", help="For sgd with momentum.")] = False,
    betas: Annotated[
        tuple[float, float] | None, Option(help="For adam and its variants. By default 0.9 0.999.")
    ] = None,
    eps: Annotated[float | None, Option(help="For adam and its variants. By default 1e-8.")] = None,
    max_grad_norm: Annotated[float | None, Option(help="Clip gradients to this norm.")] = None,
    accumulate: Annotated[
        int | None, Option(metavar="N", help="Update once in N batches, by their mean gradient.")
    ] = None,
    share_frozen: Annotated[
        bool, Option("--share-frozen", help="Store frozen weights once, in frozen.data.")
    ] = False,
    output: Annotated[Path | None, _output("The folder. By default, MODEL.training.")] = None,
) -> None:
    """Write train.onnx, eval.onnx and state.safetensors, which train an ONNX model.

    Labels go in as the input "target". Example:

    ortgrad train-graph model.onnx --loss cross-entropy --wrt 'head.*' -o out
    """
    from ortgrad.export.export_training import export_model
    from ortgrad.export.folder.summary import summary

    output = output or model.with_suffix(".training")
    options = {"weight_decay": weight_decay, "momentum": momentum, "betas": betas, "eps": eps}
    options |= {"nesterov": nesterov or None, "lr": lr}
    settings = {"name": optimizer, **{key: x for key, x in options.items() if x is not None}}
    contents = export_model(
        model,
        output,
        settings,
        max_grad_norm=max_grad_norm,
        loss=loss,
        of=of,
        wrt=wrt or None,
        class_axis=class_axis,
        accumulate=accumulate,
        share_frozen=share_frozen,
    )
    typer.echo(f"{summary(contents)}\n")
    names = f"train.onnx, eval.onnx{', frozen.data' * share_frozen} and state.safetensors"
    typer.echo(f"Wrote {names} in {output}.")


def load_state(
    model: Model,
    state: Annotated[
        list[Path],
        Argument(
            metavar="STATE.safetensors...",
            help="The trained state. Of several, each overrides those before it.",
            readable=False,
        ),
    ],
    keep: Annotated[list[str] | None, _names("An output to keep. By default, all.")] = None,
    output: Annotated[Path | None, _output("By default, MODEL.trained.onnx.")] = None,
) -> None:
    """Put trained weights into an ONNX model: the one that was trained, or eval.onnx.

    Example:

    ortgrad load-state model.onnx out/state.safetensors -o trained.onnx
    """
    from ortgrad.export.folder.state_files import read_state
    from ortgrad.export.load_state import load_state
    from ortgrad.export.onnx_model.files import files_of, read_model, write_model

    original = read_model(model)
    output = output or model.with_suffix(".trained.onnx")
    arrays = {name: data for path in state for name, data in read_state(path)[0].items()}
    write_model(
        load_state(original, arrays, outputs=keep or None), output, [*files_of(original), *state]
    )
    typer.echo(f"Wrote {output}.")
