"""An exported file does not depend on the kernels of the machine that writes it."""

import itertools
import subprocess
import sys

import onnx
import onnx_ir as ir
import pytest
import torch
from onnx_ir import DataType

import ortgrad
from ortgrad.graph.builder import schema, type_names
from ortgrad.graph.values import OPSET, tensor
from ortgrad.passes.legalize import single_node_model
from ortgrad.runtime.kernel_support import has_kernel
from ortgrad.targets import baseline
from tests.eager_check import Lambda
from tests.export.hosts import host

NAMES = "float16 bfloat16 float double bool int8 int16 int32 int64 uint8 uint16 uint32 uint64"
TYPES = {f"tensor({name})": DataType[name.upper()] for name in NAMES.split()}
# Legalizing leaves these alone.
UNASKED = {"Constant", "If", "Loop", "Scan"}
WINDOW = {"kernel_shape": [2]}
LAYER = {"hidden_size": 2}
ATTRIBUTES = {
    "AveragePool": WINDOW, "BitShift": {"direction": "LEFT"}, "Concat": {"axis": 0},
    "DepthToSpace": {"blocksize": 2}, "Einsum": {"equation": "i->i"}, "GRU": LAYER,
    "LRN": {"size": 3}, "LSTM": LAYER, "LpPool": WINDOW, "MaxPool": WINDOW,
    "MaxRoiPool": {"pooled_shape": [2, 2]}, "MaxUnpool": WINDOW, "Mod": {"fmod": 1}, "RNN": LAYER,
    "RandomNormal": {"shape": [2]}, "RandomUniform": {"shape": [2]},
    "SpaceToDepth": {"blocksize": 2}, "Split": {"num_outputs": 1},
    "TfIdfVectorizer": {
        "mode": "TF", "min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0,
        "ngram_counts": [0], "ngram_indexes": [0], "pool_int64s": [1],
    },
}  # fmt: skip
RESULT_TYPE = ("to", "dtype", "output_datatype")


def specimens(formal):
    """The operator's smallest node, with each choice of types that ONNX allows."""
    counts = {"inputs": formal.min_input, "outputs": formal.min_output}
    counts["inputs"] = {"QuantizeLinear": 3, "Resize": 3}.get(formal.name, counts["inputs"])
    given, made = (type_names(formal.name, OPSET, n, kind) for kind, n in counts.items())
    allowed = {entry.type_param_str: entry.allowed_type_strs for entry in formal.type_constraints}
    names = list(dict.fromkeys([*given, *made]))
    choices = [[TYPES[t] for t in allowed.get(name, [name]) if t in TYPES] for name in names]
    for choice in itertools.product(*choices):
        types = dict(zip(names, choice, strict=True))
        if formal.name == "OptionalGetElement" and len(set(choice)) > 1:
            continue  # Its two type parameters name one type.
        settings = {key: int(types[made[0]]) for key in RESULT_TYPE if key in formal.attributes}
        node = ir.node(
            formal.name,
            [tensor("x", types[name], None) for name in given],
            settings | ATTRIBUTES.get(formal.name, {}),
            outputs=[tensor("y", types[name], None) for name in made],
        )
        yield choice, single_node_model(node, types)


def test_what_the_table_admits_loads():
    names = {entry.name for entry in onnx.defs.get_all_schemas() if not entry.domain} - UNASKED
    formals = [found for name in sorted(names) if (found := schema(name, OPSET))]
    admitted = [
        (formal.name, types, model)
        for formal in formals
        if not formal.deprecated
        for types, model in specimens(formal)
        if baseline.has_kernel(model)
    ]
    assert len(admitted) > 1000
    cpu = torch.device("cpu")
    assert not [(name, types) for name, types, model in admitted if not has_kernel(cpu, model)]


@pytest.mark.parametrize(
    ("op_type", "dtype"),
    [("Cos", DataType.DOUBLE), ("Exp", DataType.INT64), ("Mish", DataType.FLOAT)],
)
def test_what_the_oldest_runtime_lacks_is_refused(op_type, dtype):
    node = ir.node(op_type, [tensor("x", dtype, None)], outputs=[tensor("y", dtype, None)])
    assert not baseline.has_kernel(single_node_model(node, {}))


EXPORT = """
import sys
sys.modules["onnxruntime"] = None  # Importing it now fails.
import torch, ortgrad

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).cos().erf().sum()

net, args = Net(3, 2).double(), (torch.randn(4, 3).double(),)
ortgrad.export_gradients(net, args, "gradients.onnx")
ortgrad.export_training(net, args, ".", optimizer=torch.optim.Adam(net.parameters()))
"""


def test_exporting_needs_no_runtime(tmp_path):
    subprocess.run([sys.executable, "-c", EXPORT], cwd=tmp_path, check=True)
    for name in ("gradients", "train", "eval"):
        used = {node.op_type for node in onnx.load(tmp_path / f"{name}.onnx").graph.node}
        assert "Sin" in used
        assert not used & {"Cos", "Erf"}  # The oldest runtime has neither in float64.


def test_the_gradient_of_a_slice_with_steps_loads_in_a_default_session(tmp_path):
    x, dy = torch.randn(3, 4), torch.randn(3, 2)
    ortgrad.export_gradients(Lambda(lambda x: x[:, ::2].sin()), x, tmp_path / "g.onnx")
    found = host(tmp_path / "g.onnx")({"args.0": x, "output.grad": dy})["args.0.grad"]
    torch.testing.assert_close(torch.tensor(found[:, ::2]), dy * x[:, ::2].cos())
    assert not found[:, 1::2].any()


def test_an_expansion_to_nothing_survives_the_optimizer(tmp_path):
    x = torch.randn(3, 1)
    ortgrad.export_gradients(Lambda(lambda x: x.expand(3, 0).cos().sum(1)), x, tmp_path / "g.onnx")
    found = host(tmp_path / "g.onnx")({"args.0": x, "output.grad": torch.ones(3)})
    assert not found["output"].any()
    assert not found["args.0.grad"].any()
