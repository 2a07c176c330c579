"""Reading a training folder."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from ortgrad.errors import OrtgradError
from ortgrad.export.folder import layout
from ortgrad.export.folder.accumulation import gradients_of
from ortgrad.export.folder.precision import without_bfloat16
from ortgrad.export.folder.state_files import read_names
from ortgrad.export.onnx_model.files import StrPath, files_of, read_model
from ortgrad.export.onnx_model.stored_tensors import fed_inputs
from ortgrad.training.batches import BatchSpec, InputSpec


class Folder:
    """The inputs and outputs of a training folder's graphs. It keeps no graph, to save memory."""

    def __init__(self, directory: StrPath) -> None:
        self.path = Path(directory).absolute()
        self.state_file = self.path / layout.STATE_FILE
        if not (self.path / layout.TRAIN).exists():
            raise OrtgradError(
                f"{directory} is not a training folder: it has no {layout.TRAIN}. "
                "`ortgrad train-graph` and `export_training` write one."
            )
        self._versions = {name: self._version(name) for name in (layout.TRAIN, layout.EVAL)}
        model = self.read(layout.TRAIN)
        self.sources = [*files_of(model), self.path / layout.EVAL]
        self.changing = {str(y.name).removesuffix(layout.NEXT) for y in model.graph.outputs[1:]}
        marked = (x.name for x in fed_inputs(model.graph) if layout.role(x) == layout.STATE_ROLE)
        state_names = {*read_names(self.state_file), *self.changing, *marked}
        self.batch = BatchSpec(x for x in fed_inputs(model.graph) if x.name not in state_names)
        self.state = {
            str(x.name): InputSpec.of(x) for x in fed_inputs(model.graph) if x.name in state_names
        }
        # This is empty for older files that do not name their gradients. Their graphs can neither
        # skip a batch nor accumulate.
        self.trained = list(gradients_of(model.graph))

    def read(self, name: str) -> ir.Model:
        path = self.path / name
        model = read_model(path)
        if self._version(name) != self._versions[name]:
            raise OrtgradError(
                f"{path} has changed under the Trainer. Save a checkpoint, and make another."
            )
        if layout.FORMAT not in model.metadata_props:
            raise OrtgradError(f"Neither `export_training` nor `ortgrad train-graph` wrote {path}.")
        layout.check_format(model.metadata_props, path)
        without_bfloat16(model.graph)  # Files of format 1 may have bfloat16 inputs and outputs.
        return model

    def _version(self, name: str) -> tuple[int, int] | None:
        status = (self.path / name).stat() if (self.path / name).exists() else None
        return status and (status.st_mtime_ns, status.st_size)
