"""What the CUDA provider makes of a graph, and what a step asks of CUDA."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir
import torch

import ortgrad
from ortgrad.graph import walk
from ortgrad.runtime.gpu import gpu_of
from ortgrad.targets.cuda.generated import GeneratedCudaSession
from tests.cuda import standins
from tests.cuda.standins import TO_DEVICE, TO_HOST
from tests.eager_check import Lambda

CUDA = torch.device("cuda", 0)
KERNELS = ["standard", "generated"]
# A size, or an optimizer's coefficients, may be needed on the device.
SMALL_UPLOAD = 4096
# On CUDA these wait by nature: for a condition, a count, a position or a list of tensors.
_WAITING = re.compile(r"If|Loop|NonZero|Compress|GatherND|TensorScatter|.*Sequence.*")


def wrap(model, fallback="never", kernels="standard"):
    model = model if isinstance(model, torch.nn.Module) else Lambda(model)
    return ortgrad.ORTModule(model, fallback=fallback, kernels=kernels)


def given(*shape, device=CUDA, dtype=torch.float32):
    return torch.ones(shape).to(device, dtype).requires_grad_()


def warm_step(model, *args):
    """The calls of a third forward and backward pass."""
    for _ in range(3):
        with standins.logged() as calls:
            model(*args).sum().backward()
    return calls


class Placement(NamedTuple):
    on_gpu: list[str]
    sizes_on_cpu: list[str]
    tensors_on_cpu: list[str]
    sizes_fetched: list[str]  # Waits for what the host could have computed.
    data_fetched: list[str]  # Waits where data decides a size, a branch or a setting.

    def faults(self):
        return self.tensors_on_cpu + ([] if self.data_fetched else self.sizes_fetched)


class _Recorded(GeneratedCudaSession):
    def _load_with(self, options, settings):
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = path = str(Path(folder, "placed.onnx"))
            self.loaded = super()._load_with(options, settings)
            self.placed = ir.load(path).graph
        return self.loaded


def placement(lowered):
    """Where the provider puts each node of a lowered graph, its subgraphs' included."""
    outputs = [CUDA] * (len(lowered.outputs) - lowered.needs.checked)
    recorded = _Recorded(gpu_of(CUDA), lowered, CUDA, outputs)
    session, graph = recorded.loaded, recorded.placed
    on_gpu = {
        node.name
        for part in session.get_provider_graph_assignment_info()
        for node in part.get_nodes()
        if part.ep_name == "CUDAExecutionProvider"
    }
    found = Placement(*([] for _ in Placement._fields))
    data = {x for body in walk.all_graphs(graph) for x in body.inputs if not _is_anchored(x)}
    fed = [x for x in graph.inputs if not x.is_initializer()]
    for x, memory in zip(fed, session.get_input_memory_infos(), strict=True):
        found.data_fetched.extend([x.name] * bool(x in data and x.uses() and memory.name == "Cpu"))
    for node in graph.all_nodes():
        reads_data = node.op_type not in ("Shape", "Size") and data & set(walk.operands(node))
        data.update(node.outputs if reads_data else ())
        if node.op_type == "MemcpyToHost":
            (found.data_fetched if reads_data else found.sizes_fetched).append(_chain(node))
        elif _waits(node, data) and (reads_data or node.name in on_gpu):
            found.data_fetched.append(node.op_type)
        elif node.name in on_gpu:
            found.on_gpu.append(node.name)
        elif node.op_type != "MemcpyFromHost":
            (found.tensors_on_cpu if reads_data else found.sizes_on_cpu).append(_chain(node))
    return found


def _waits(node, data):
    if node.op_type in ("Div", "Mod"):  # An integer division waits, to check for a zero divisor.
        return node.inputs[1] in data and node.inputs[1].dtype in (
            ir.DataType.INT32,
            ir.DataType.INT64,
        )
    return _WAITING.fullmatch(node.op_type)


def _chain(node, depth=3):
    """The operators that lead to a node, for a failure's message."""
    made = [x.producer() for x in node.inputs if x is not None and not x.is_initializer()]
    parts = [_chain(n, depth - 1) if n else "input" for n in made] if depth else ["..."]
    return f"{node.op_type}({', '.join(parts)})"


def _is_anchored(x):
    """Whether the input is a size, which lowering keeps on the host by adding a Shape's zero."""
    sums = [walk.ancestors(n.inputs[1:]) for n in x.consumers() if n.op_type == "Add"]
    kinds = [{n.op_type for n in nodes if x not in n.inputs} - {"Squeeze"} for nodes in sums]
    return len(x.uses()) == 1 and kinds == [{"Shape"}]


def assert_well_placed(lowered):
    found = placement(lowered)
    assert not found.faults() + found.data_fetched
    return found


def disturbances(calls):
    """The calls that wait for the device, allocate, or move tensors between it and the host."""
    return [
        call
        for call in calls
        if call.name.endswith("Synchronize")
        or call.name in ("cudaMalloc", "cudaFree", "cudaMemcpy", "cudaMallocHost", "cudaHostAlloc")
        or call.detail == "pinned"  # ONNX Runtime would never free it.
        or (call.name == "cudaMemcpyAsync" and call.direction == TO_HOST)
        or (
            call.name == "cudaMemcpyAsync"
            and call.direction == TO_DEVICE
            and call.size > SMALL_UPLOAD
        )
    ]


def streams(calls):
    """Each device and stream that was given work. 1 is CUDA's other name for stream 0."""
    work = (call for call in calls if call.stream is not None)
    return {(call.device, 0 if call.stream == 1 else call.stream) for call in work}
