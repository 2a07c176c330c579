"""The command that trains a folder on a file of examples."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from ortgrad.display import plural
from ortgrad.errors import OrtgradError

if TYPE_CHECKING:
    from ortgrad.training.data import Examples
    from ortgrad.training.loop import Loop

_SAVE_SECONDS = 300


def _file(text: str, *flags: str) -> Any:
    return Option(*flags, metavar="FILE", help=text, show_default=False, readable=False)


def _count(text: str) -> Any:
    return Option(metavar="N", min=1, help=text, show_default=False)


def train(
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="What train-graph wrote.", readable=False)
    ],
    data: Annotated[Path, _file("npz or safetensors: an array for each input, a row an example.")],
    eval_data: Annotated[Path | None, _file("Held-out examples, to report the loss of.")] = None,
    epochs: Annotated[int | None, _count("Passes over the data. By default 1.")] = None,
    steps: Annotated[int | None, _count("Steps in all, in place of --epochs.")] = None,
    batch_size: Annotated[int | None, _count("By default 32, or the model's fixed size.")] = None,
    accumulate: Annotated[int | None, _count("Batches in a step. By default, as exported.")] = None,
    lr: Annotated[float | None, Option(help="The learning rate. By default, the state's.")] = None,
    shuffle: Annotated[bool, Option(help="Take each epoch in a new order.")] = True,
    seed: Annotated[int, Option(min=0, help="For the order, and for dropout.")] = 0,
    device: Annotated[str, Option(help="cpu, webgpu, cuda or cuda:N.")] = "cpu",
    kernels: Annotated[str, Option(help="generated or standard.")] = "generated",
    checkpoint: Annotated[Path | None, _file("By default, FOLDER/checkpoint.safetensors.")] = None,
    save_every: Annotated[
        int | None, _count("Steps between checkpoints. By default, five minutes' worth.")
    ] = None,
    eval_every: Annotated[
        int | None, _count("Steps between reports. By default, an epoch.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the checkpoint, if there is one.")
    ] = False,
    state: Annotated[Path | None, _file("Start from this state, not from the folder's.")] = None,
    output: Annotated[
        Path | None, _file("Write the trained model for inference.", "--output", "-o")
    ] = None,
) -> None:
    """Train a folder on a file of examples. Ctrl-C writes a checkpoint, and stops.

    Example:

    ortgrad train out --data train.npz --eval-data test.npz --epochs 3 -o trained.onnx
    """
    from ortgrad.export.folder import layout
    from ortgrad.export.folder.state_files import backup_name
    from ortgrad.files import drafts, refuse_overwriting
    from ortgrad.training.data import Examples
    from ortgrad.training.loop import Loop
    from ortgrad.training.trainer import Trainer, batch_spec, unload

    if epochs and steps:
        raise OrtgradError("Give --epochs or --steps, not both.")
    checkpoint = checkpoint or folder / "checkpoint.safetensors"
    folder_files = (
        folder / x for x in (layout.TRAIN, layout.EVAL, layout.STATE_FILE, layout.FROZEN)
    )
    sources = [path for path in (data, eval_data, *folder_files) if path and path.exists()]
    if output and output.resolve() in (checkpoint.resolve(), state and state.resolve()):
        raise OrtgradError(f"{output} cannot hold both a state and the model. Choose another name.")
    for path in filter(None, (checkpoint, output)):
        refuse_overwriting(path, sources)
    trainer = Trainer(folder, device, kernels=kernels, seed=seed, accumulate=accumulate)
    examples = Examples(data, batch_spec(trainer), batch_size)
    held_out = Examples(eval_data, examples.spec, examples.size) if eval_data else None
    loop = Loop(trainer, examples, seed, shuffle)
    total = steps or (epochs or 1) * loop.steps_per_epoch
    for file, loaded in ((data, examples), (eval_data, held_out)):
        if loaded and loaded.unused:
            typer.echo(f"The model has no input for {', '.join(loaded.unused)} of {file}.")
    resumes = resume and checkpoint.exists()
    if resumes:
        loop.resume(checkpoint)
        typer.echo(f"Resuming from {checkpoint}, after step {loop.position:,}.")
    elif state:
        trainer.load(state)
    if lr is not None:
        trainer.lr = lr
    for path in filter(None, (checkpoint, output)):
        with drafts(path.parent):  # Fail before training if the folder cannot be written.
            pass
    earlier = [checkpoint] if checkpoint.exists() and not resumes else []

    def save() -> None:
        if earlier:
            backup = earlier.pop().rename(backup_name(checkpoint))
            print(
                f"The earlier checkpoint is kept as {backup}. --resume would have gone on from it."
            )
        loop.save(checkpoint)

    typer.echo(
        f"Training on {plural(examples.count, 'example')}, {examples.size * loop.accumulate} a "
        f"step, for {plural(max(total - loop.position, 0), 'step')}."
    )
    stopped = _run(loop, total, held_out, eval_every or loop.steps_per_epoch, save_every, save)
    if stopped:
        typer.echo(
            f"Stopped after step {loop.position:,}. Add --resume to go on from {checkpoint}."
        )
        raise typer.Exit(128 + stopped)
    typer.echo(f"The checkpoint is {checkpoint}.")
    if output:
        unload(trainer)
        trainer.export(output)
        typer.echo(f"Wrote {output}.")


def _run(
    loop: Loop,
    total: int,
    held_out: Examples | None,
    report_every: int,
    save_every: int | None,
    save: Callable[[], None],
) -> int:
    """Train up to step `total`. Returns the number of the signal that stopped it, or 0."""
    from rich import progress

    from ortgrad.training.loop import mean_loss

    def report(losses: list[float]) -> None:
        finite = list(filter(math.isfinite, losses))
        parts = [f"loss {sum(finite) / len(finite):.4f}"] if finite else []
        parts += [f"{len(losses) - len(finite)} not finite"] * (len(finite) < len(losses))
        parts += [f"held-out loss {mean_loss(loop.trainer, held_out):.4f}"] if held_out else []
        epoch = round(loop.position / loop.steps_per_epoch, 2)
        print(f"Step {loop.position:,}, epoch {epoch:g}: {', '.join(parts)}", flush=True)

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(*columns, "{task.description}", transient=True)
    bar.disable = not bar.console.is_terminal
    losses, saved_at = list[float](), time.monotonic()
    start, updates = loop.position, loop.trainer.steps
    if held_out:
        report([])
    with _deferred_signals() as signals, bar:
        task = bar.add_task("", total=total, completed=loop.position)
        while loop.position < total and not signals:
            try:
                losses += loop.step()
            except OrtgradError:
                if loop.position > start:
                    save()
                    print(f"Step {loop.position + 1:,} failed. The checkpoint has those before.")
                raise
            bar.update(task, completed=loop.position, description=f"loss {losses[-1]:.4f}")
            late = time.monotonic() - saved_at > _SAVE_SECONDS
            due = loop.position % save_every == 0 if save_every else late
            if due and loop.position < total:
                save()
                saved_at = time.monotonic()
            if loop.position % report_every == 0 and loop.position < total:
                report(losses)
                losses.clear()
        if not signals and loop.position > start and loop.trainer.steps == updates:
            raise OrtgradError(
                "No batch had a finite loss and finite gradients, so nothing was learnt."
            )
        save()
    if losses and not signals:
        report(losses)
    return signals[0] if signals and loop.position < total else 0


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Record a SIGINT or SIGTERM, so that the step can finish. A second signal acts at once."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Only the main thread can set signal handlers.
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in numbers if is_main}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def record(number: int, _: Any) -> None:
        received.append(number)
        restore()

    for number in previous:
        signal.signal(number, record)
    try:
        yield received
    finally:
        restore()
