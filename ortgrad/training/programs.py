"""One graph of a training folder, loaded and ready to run."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ortgrad.errors import OrtgradError
from ortgrad.export.folder.accumulation import add_accumulation, is_accumulation
from ortgrad.export.onnx_model.stored_tensors import fed_inputs
from ortgrad.graph import inference, walk
from ortgrad.training import seeded_random
from ortgrad.training.backends import Backend
from ortgrad.training.batches import BatchSpec
from ortgrad.training.folders import Folder

# Matches the name that `graph.checks.require` gives to a node that checks a condition.
_FAILED_CHECK = re.compile(rf"needs (.+?) \({walk.PREFIX}")


class Program:
    def __init__(
        self, folder: Folder, name: str, backend: Backend, accumulate: bool = False
    ) -> None:
        """With `accumulate`, accumulation is added to a graph that was exported without."""
        self._backend = backend
        try:
            self._run = backend.open(lambda: self._read(folder, name, accumulate))
        except OrtgradError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise OrtgradError(f"ONNX Runtime cannot load {folder.path / name}: {error}") from None

    def _read(self, folder: Folder, name: str, accumulate: bool) -> tuple[ir.Model, Path]:
        model = folder.read(name)
        graph = model.graph
        if accumulate:
            add_accumulation(graph)
        self.batch = BatchSpec(
            x
            for x in fed_inputs(model.graph)
            if x.name not in folder.state and not is_accumulation(str(x.name))
        )
        # ONNX Runtime would copy an unused input from the device to the host on every run.
        for x in [x for x in graph.inputs if not (x.uses() or x.is_graph_output())]:
            graph.inputs.remove(x)
        self.inputs = [str(x.name) for x in fed_inputs(model.graph)]
        self.outputs = [str(y.name) for y in graph.outputs]
        self._keys = 0
        if any(map(seeded_random.is_random, graph.all_nodes())):
            inference.infer_graph(graph)
            self._keys = seeded_random.seed_draws(graph)
        # Whether the seed determines every random draw.
        self.repeatable = not any(map(seeded_random.is_random, graph.all_nodes()))
        return model, _data_folder(model, folder.path)

    def __call__(
        self, values: Mapping[str, Any], outputs: Sequence[str], seed: Sequence[int]
    ) -> dict[str, Any]:
        inputs = {name: values[name] for name in self.inputs}
        if self._keys:
            inputs[seeded_random.KEYS] = self._backend.put(
                seeded_random.random_keys(self._keys, *seed)
            )
        try:
            return dict(zip(outputs, self._run(inputs, outputs), strict=True))
        except Exception as error:
            if need := _FAILED_CHECK.search(str(error)):
                raise OrtgradError(
                    f"The model cannot take this batch: it needs {need[1]}."
                ) from None
            raise OrtgradError(f"ONNX Runtime failed on this batch: {error}") from None


def _data_folder(model: ir.Model, folder: Path) -> Path:
    """Make external data paths relative, as ONNX Runtime requires, and return their folder."""
    for value in (x for graph in model.graphs() for x in graph.initializers.values()):
        if isinstance(data := value.const_value, ir.ExternalTensor):
            file = Path(data.path)
            folder = file.parent  # A symbolic link may lead elsewhere, as in a model hub's cache.
            value.const_value = ir.ExternalTensor(
                file.name, data.offset, data.length, data.dtype, shape=data.shape,
                name=str(value.name), base_dir=folder,
            )  # fmt: skip
    return folder
