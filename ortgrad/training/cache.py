"""Keeping a training graph with its generated kernels in the disk cache."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

import onnx
import onnx_ir as ir

from ortgrad.kernels.codegen.processor import Processor
from ortgrad.runtime.array_session import SerializedModel
from ortgrad.store import LIMIT_BYTES, digest, open_store, source_digest
from ortgrad.targets.cpu.exported import ExportedCpu

# A graph with its weights in Constant nodes could otherwise push everything else out of the cache.
_LARGEST_ENTRY = LIMIT_BYTES // 8


def with_kernels(model: ir.Model, processor: Processor) -> SerializedModel:
    """Lower the model in place, or find the result of doing so in the cache.

    An entry leaves out the initializers, which are taken from the model again.
    """
    store = open_store()
    key = _key(model, processor) if store else ""
    weights = {name: x.const_value for name, x in model.graph.initializers.items()}
    if not (entry := store and store.read(key)):
        ExportedCpu(processor).lower(model.graph)
        kept = [n for n, x in model.graph.initializers.items() if x.const_value is weights.get(n)]
        for name in kept:
            del model.graph.initializers[name]
        lowered = SerializedModel.of(model)
        entry = json.dumps([kept, lowered.op_types, lowered.code]).encode() + b"\n" + lowered.model
        if store and len(entry) <= _LARGEST_ENTRY:
            store.write(key, entry)
    header, _, serialized = entry.partition(b"\n")
    kept, op_types, code = json.loads(header)
    proto = onnx.load_model_from_string(serialized)
    for name in kept:
        ir.serde.serialize_tensor_into(tensor := proto.graph.initializer.add(), weights[name])  # type: ignore[arg-type]
        tensor.name = name
    return SerializedModel(proto.SerializeToString(), op_types, code)


def _key(model: ir.Model, processor: Processor) -> str:
    """Lowering may read small constants from external data, so those files count too."""
    tensors = (x.const_value for graph in model.graphs() for x in graph.initializers.values())
    files = sorted({Path(x.path) for x in tensors if isinstance(x, ir.ExternalTensor)})
    stamps = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    graph = hashlib.sha256(ir.to_proto(model).SerializeToString()).hexdigest()
    return digest("training graph", source_digest(), processor, graph, stamps)
