"""Finishing the two graphs of a training folder, and writing its files."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.external_data import convert_tensors_from_external
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from ortgrad.errors import warn
from ortgrad.export.folder import layout, state_files
from ortgrad.export.folder.accumulation import (
    accumulation_state,
    add_accumulation,
    gradients_of,
    join,
)
from ortgrad.export.folder.layout import EVAL, FROZEN, STATE_FILE, TRAIN, State
from ortgrad.export.folder.precision import hold_in_float32, widened, without_bfloat16
from ortgrad.export.onnx_model import finishing
from ortgrad.export.onnx_model.files import StrPath, load_external_constants, save
from ortgrad.files import drafts
from ortgrad.graph.values import tensor

# Tensors up to this size stay in the graphs, since they may be shapes or axes, and the shape
# inference of ONNX Runtime 1.32 does not read external data.
_SMALL_BYTES = 1024
_ALIGNMENT = 64


class FolderContents(NamedTuple):
    """The two models and the initial state of a training folder."""

    train: ir.Model
    evaluation: ir.Model
    state: State


def write_folder(
    directory: StrPath,
    contents: FolderContents,
    accumulate: int | None,
    share_frozen: bool,
    sources: Sequence[Path] = (),
) -> None:
    """Write all of the folder's files or none, and back up a trained state that is in the way."""
    needs_format_2 = _finish(contents, accumulate) or share_frozen
    graphs = {TRAIN: contents.train, EVAL: contents.evaluation}
    folder, digest = Path(directory), state_files.digest(contents.state)
    old, backup = folder / STATE_FILE, None
    with drafts(folder, sources) as scratch:
        if share_frozen:
            _share_frozen(list(graphs.values()), scratch / FROZEN)
        for name, model in graphs.items():
            model.metadata_props[layout.FORMAT] = layout.FORMATS[needs_format_2]
            if share_frozen:
                ir.save(model, scratch / name, "protobuf")
            else:
                save(model, scratch / name)
        state_files.write_state(
            scratch / STATE_FILE, contents.state, {state_files.EXPORTED: digest}
        )
        if state_files.is_worth_keeping(old, digest):
            backup = state_files.backup_name(old)
            shutil.copy2(old, scratch / backup.name)
    if backup:
        warn(f"{old} had been trained or changed, so it is kept as {backup}.")


def _finish(contents: FolderContents, accumulate: int | None) -> bool:
    """Give both models the whole state as inputs. Returns whether the folder needs format 2."""
    (train, evaluation), state = (model.graph for model in contents[:2]), contents.state
    join(train)
    if accumulate is not None:
        add_accumulation(train)
        state |= accumulation_state({x: widened(state[x]) for x in gradients_of(train)}, accumulate)
    changed = [without_bfloat16(graph) for graph in (train, evaluation)]
    state_inputs = [x for x in train.inputs if x.name in state]
    float32_names = [str(x.name) for x in state_inputs if x.dtype == ir.DataType.FLOAT]
    changed.append(hold_in_float32(evaluation, float32_names))
    state |= {name: widened(state[name]) for name in float32_names}
    known = {x.name for x in evaluation.inputs}
    evaluation.inputs.extend(
        tensor(str(x.name), x.dtype, x.shape) for x in state_inputs if x.name not in known
    )
    for model in (contents.train, contents.evaluation):
        for x in (x for x in model.graph.inputs if x.name in state):
            x.metadata_props[layout.ROLE] = layout.STATE_ROLE
        finishing.finalize(model, finishing.interface_shapes(model.graph))
    return any(changed) or accumulate is not None or layout.LOSS_SCALE in state


def _share_frozen(models: Sequence[ir.Model], path: Path) -> None:
    """Write each distinct initializer once to `path`, as external data of both models."""
    offsets: dict[bytes, int] = {}
    with path.open("wb") as file:
        for model in models:
            LiftConstantsToInitializersPass(size_limit=_SMALL_BYTES)(model)
            load_external_constants(model)
            for value in (x for graph in model.graphs() for x in graph.initializers.values()):
                data = value.const_value
                if data is None or data.dtype == ir.DataType.STRING:
                    continue
                if data.nbytes <= _SMALL_BYTES:
                    if isinstance(data, ir.ExternalTensor):
                        (value.const_value,) = convert_tensors_from_external([data])
                    continue
                raw = data.tobytes()
                if (key := hashlib.sha256(raw).digest()) not in offsets:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    offsets[key] = file.tell()
                    file.write(raw)
                value.const_value = ir.ExternalTensor(
                    path.name,
                    offsets[key],
                    len(raw),
                    data.dtype,
                    shape=ir.Shape(data.shape.numpy()),
                    name=str(value.name),
                )
