"""The `ortgrad` command. Each command imports what it needs when it runs, so `--help` is quick."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any

import typer
from typer.core import TyperGroup

from ortgrad.cli import diagnose, graphs, lora, train
from ortgrad.errors import OrtgradError


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except OrtgradError as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from None


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    """Print a warning without its place in ortgrad's source, which would not help the user."""
    print(f"Warning: {message}", file=sys.stderr)


app = typer.Typer(
    cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


@app.callback()
def main() -> None:
    """Gradients and training on ONNX Runtime, with backward graphs built in standard ONNX."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


app.command()(graphs.grad)
app.command()(graphs.train_graph)
app.command()(train.train)
app.command()(graphs.load_state)
app.command()(lora.add_lora)
app.command()(lora.merge_lora)
app.command()(diagnose.doctor)
app.command()(diagnose.ops)
app.command()(diagnose.check)
