"""Running a graph of Triton kernels with no ONNX Runtime, by the code that launches them in it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from ortgrad.capture.symbolic import TORCH_DTYPES
from ortgrad.graph.values import OPSET
from ortgrad.kernels.codegen.kernel import DOMAIN
from ortgrad.kernels.launch import Launch
from ortgrad.passes.simplify import RESHAPES
from ortgrad.runtime.gpu import Gpu
from ortgrad.runtime.lowered import Lowered
from ortgrad.runtime.session import Session
from ortgrad.targets.base import Pass
from ortgrad.targets.cuda.generated import GeneratedCuda
from ortgrad.targets.devices import DeviceTarget


class Direct(GeneratedCuda):
    """A target that skips each kernel's trial, which needs ONNX Runtime. The caller checks them."""

    moved = 0  # The bytes that its kernels have read and written, each tensor counted once.
    compile = DeviceTarget.compile

    def key(self) -> None:
        return None

    def passes(self) -> Sequence[Pass]:
        passes = super().passes()
        return passes[: [step.name for step in passes].index("fuse") + 1]

    def open(self, graph: Lowered, output_devices: Sequence[torch.device]) -> Session:
        return DirectSession(self.gpu, graph)

    def _admit(self, fusion: Any, arguments: Any, source: Any, describe: Any) -> Launch:
        return describe(self.gpu.compile(source))


class DirectSession(Session):
    """A session that runs only Triton kernels, reshapes and arithmetic on sizes."""

    def __init__(self, gpu: Gpu, graph: Lowered) -> None:
        self._gpu, self._launches = gpu, list(map(Launch.from_json, graph.code))
        proto = onnx.load_from_string(graph.model).graph
        self._nodes = [(node, _evaluator(node)) for node in proto.node]
        described = itertools.chain(proto.value_info, proto.output)
        self._types = {y.name: TORCH_DTYPES[y.type.tensor_type.elem_type] for y in described}
        super().__init__(graph, gpu.device)

    def hold(self, tensors: Sequence[Tensor]) -> list[Any]:
        return list(tensors)

    def _load(self, settings: Any) -> None:
        return None

    def _run(self, values: list[Any], count: int, targets: list[Any], receipt: Any) -> list[Any]:
        known = {
            name: x.detach().contiguous() for name, x in zip(self.graph.inputs, values, strict=True)
        }
        places = dict(zip(self.graph.outputs, targets, strict=False))
        for node, evaluator in self._nodes:
            given = [known[name] for name in node.input]
            if evaluator is None:
                results = self._launch(node, given, places)
            else:
                results = [_stock(node, evaluator, given)]
            known.update(zip(node.output, results, strict=True))
        for name, target in places.items():
            if known[name] is not target:
                target.copy_(known[name])
        return [known[name] for name in self.graph.outputs[len(targets) :]]

    def _launch(self, node: Any, given: list[Tensor], places: dict[str, Tensor]) -> list[Tensor]:
        def allocate(position: int, shape: list[int]) -> Tensor:
            name = node.output[position]
            if name in places:
                return places[name]
            return torch.empty(shape, dtype=self._types[name], device=self.device)

        inputs = [x.to(self.device, non_blocking=True) for x in given[1:]]
        launch = self._launches[node.attribute[0].i]
        outputs = self._gpu.run(launch, given[0].tolist(), inputs, allocate)
        Direct.moved += sum(x.nbytes for x in (*inputs, *outputs))
        return outputs


def _evaluator(node: Any) -> ReferenceEvaluator | None:
    return None if node.domain == DOMAIN else ReferenceEvaluator(node, opsets={"": OPSET})


def _stock(node: Any, evaluator: ReferenceEvaluator, given: list[Tensor]) -> Tensor:
    if node.op_type == "Constant":
        data = onnx.numpy_helper.to_array(proto := node.attribute[0].t)
        flat = torch.tensor(list(data.tobytes()), dtype=torch.uint8)
        return flat.view(TORCH_DTYPES[proto.data_type]).view(data.shape)
    views = node.op_type in (*RESHAPES, "Identity")
    shape_only = views or node.op_type in ("Shape", "Size")
    arrays = [np.broadcast_to(False, given[0].shape)] * shape_only
    if any(x.numel() > 64 or x.is_cuda for x in given[shape_only:]):
        raise NotImplementedError(f"{node.op_type} is in no Triton kernel")
    arrays += [x.numpy() for x in given[shape_only:]]
    (y,) = evaluator.run(None, dict(zip(node.input, arrays, strict=True)))
    return given[0].view(y.shape) if views else torch.from_numpy(np.array(y))
