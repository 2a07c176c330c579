"""Reading and writing `.onnx` files, with their external data."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ortgrad.errors import OrtgradError
from ortgrad.export.onnx_model.serialization import to_proto
from ortgrad.export.onnx_model.validation import TOO_DEEP, valid_copy
from ortgrad.files import drafts
from ortgrad.graph import notes

StrPath = str | os.PathLike[str]
# A protobuf message is limited to 2 GiB. This leaves 128 MiB for the nodes.
EMBEDDED_BYTES = 2**31 - 2**27


def read_model(path: StrPath) -> ir.Model:
    """Read and validate a model. External data stays on disk, and `files_of` lists every file."""
    path = Path(path)
    proto = _parse(path)
    files = {path}
    for tensor in _tensors(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            files.add(_locate(tensor, path))
        elif tensor.HasField("raw_data") and len(tensor.raw_data) != _size(tensor):
            raise OrtgradError(f"{path} is damaged: the data of {tensor.name!r} misfits its shape.")
    model = valid_copy(proto)
    notes.FILES.set(model, sorted(files))
    return model


def files_of(model: ir.Model) -> list[Path]:
    return notes.FILES.of(model)


def write_model(model: ir.Model, path: StrPath, sources: list[Path] | None = None) -> None:
    """Write the model atomically. None of the files in `sources` may be overwritten."""
    path = Path(path)
    with drafts(path.parent, sources or ()) as scratch:
        save(model, scratch / path.name)


def save(model: ir.Model, path: Path) -> None:
    """Write the model. If it is too large for protobuf, its tensors go into `<name>.data`."""
    tensors = [
        value.const_value for graph in model.graphs() for value in graph.initializers.values()
    ]
    tensors += [
        attribute.value
        for node in model.graph.all_nodes()
        for attribute in node.attributes.values()
        if attribute.type == ir.AttributeType.TENSOR
    ]
    if sum(tensor.nbytes for tensor in tensors if tensor is not None) > EMBEDDED_BYTES:
        data = f"{path.name}.data"
        ir.save(model, path, "protobuf", data, size_threshold_bytes=1024, convert_attributes=True)
    else:
        load_external_constants(model)
        onnx.save(to_proto(ir.external_data.load_to_model(model)), path, "protobuf")


def load_external_constants(model: ir.Model) -> None:
    """Read the external data of node attributes, which onnx-ir 1.2's `load_to_model` skips."""
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                (data,) = ir.external_data.convert_tensors_from_external([attribute.value])
                node.attributes[name] = ir.AttrTensor(name, data)


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.exists() and not path.is_file():
            raise OrtgradError(f"Cannot read {path}: it is not a file.")
        if path.stat().st_size >= 2**31:
            raise OrtgradError(f"{path} is not an ONNX model: none can be over 2 GiB.")
        data = path.read_bytes()
    except OSError as error:
        raise OrtgradError(f"Cannot read {path}: {error.strerror}.") from error
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise OrtgradError(f"{path} {TOO_DEEP}.") from error
    else:
        if proto.HasField("graph") and (proto.opset_import or 0 < proto.ir_version < 3):
            if not proto.opset_import:
                proto.opset_import.add(version=1)
            return proto
    raise OrtgradError(f"{path} {_diagnosis(data)}.")


def _diagnosis(data: bytes) -> str:
    """Say why these bytes are not an ONNX model."""
    if not data:
        return "is empty, so it is not an ONNX model"
    if data.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not an ONNX model. Run `git lfs pull`"
    if data.startswith(b"PK"):
        return "is a zip archive, such as a PyTorch checkpoint, not an ONNX model"
    if data.startswith(b"\x08"):  # A serialised model starts with the field for its IR version.
        return "is truncated or damaged: it starts as an ONNX model, but cannot be read to its end"
    return "is not an ONNX model"


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    for field, content in message.ListFields():
        if field.message_type is not None and field.message_type.name != "ValueInfoProto":
            for item in [content] if hasattr(content, "ListFields") else content:
                yield from [item] if isinstance(item, onnx.TensorProto) else _tensors(item)


def _size(tensor: onnx.TensorProto) -> int:
    try:
        return math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize)
    except (TypeError, ValueError) as error:
        raise OrtgradError(f"The tensor {tensor.name!r} has no valid data type.") from error


def _locate(tensor: onnx.TensorProto, model: Path) -> Path:
    """Check a tensor's external data file, make its location absolute, and return its path."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"The external data of {tensor.name!r}, {location!r},"
    file = Path(os.path.realpath(model.parent / location.replace("\0", "?")))
    # In a model hub's cache, the model and its data are symbolic links into a second folder.
    folders = model.parent.resolve(), model.resolve().parent
    if os.path.isabs(location) or not any(map(file.is_relative_to, folders)):
        raise OrtgradError(f"{subject} is outside the folder of {model}, so it is not read.")
    if not file.is_file() or not os.access(file, os.R_OK):
        raise OrtgradError(f"{subject} is missing or unreadable. It belongs beside {model}.")
    if file.stat().st_nlink > 1:  # The onnx package refuses hard links too.
        raise OrtgradError(f"{subject} is a hard link, which may lead outside the folder. Copy it.")
    offset, length = entries.get("offset", "0"), entries.get("length", str(_size(tensor)))
    if not (offset.isdecimal() and length.isdecimal()) or int(length) != _size(tensor):
        raise OrtgradError(f"{subject} has an offset or a length that misfits the tensor.")
    if (end := int(offset) + int(length)) > file.stat().st_size:
        raise OrtgradError(f"{subject} is truncated: it should have at least {end:,} bytes.")
    next(entry for entry in tensor.external_data if entry.key == "location").value = str(file)
    return file
