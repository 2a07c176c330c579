"""Checking `differentiate` against finite differences, with ONNX Runtime alone, or PyTorch."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from packaging.version import Version

import ortgrad

# From this release on, no case is left out.
OLD_RUNTIME = Version(onnxruntime.__version__) < Version("1.32")


def needs_sound_kernel(defect):
    """Leave a case out on old runtimes, whose own forward pass is no reference for it."""
    if OLD_RUNTIME:
        pytest.skip(f"ONNX Runtimes before 1.32 {defect}")


def normal(*shape, dtype=np.float32, seed=0):
    """Values that stay clear of zero and of each other, where most kinks are."""
    rng = np.random.default_rng([seed, *shape])
    count = int(np.prod(shape))
    spaced = np.linspace(0.15, 1.6, count) * rng.choice([-1, 1], count)
    return rng.permutation(spaced).reshape(shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def run(model, feeds, optimize=False):
    options = onnxruntime.SessionOptions()
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    names = [output.name for output in session.get_outputs()]

    def call(values):
        # Some kernels write to their inputs.
        copies = {name: np.array(value) for name, value in values.items()}
        return dict(zip(names, session.run(None, copies), strict=True))

    return call if feeds is None else call(feeds)


def declare(name, array, symbolic=False):
    shape = [f"{name}_{i}" for i in range(array.ndim)] if symbolic else array.shape
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def make_model(nodes, feeds, outputs, *, constants=None, opset=20, symbolic=False):
    """A model of `nodes`. With `symbolic`, float inputs have sizes unknown until run time."""
    graph = helper.make_graph(
        nodes,
        "test",
        [declare(name, x, symbolic and x.dtype.kind == "f") for name, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(x, name) for name, x in (constants or {}).items()],
    )
    domains = {node.domain: 1 for node in nodes} | {"": opset}
    imports = [helper.make_opsetid(*entry) for entry in domains.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    try:
        results = run(model, feeds)
    except Exception as error:
        if OLD_RUNTIME:
            pytest.skip(f"this ONNX Runtime cannot run the forward model: {error}"[:200])
        raise
    for output, (name, y) in zip(model.graph.output, results.items(), strict=True):
        output.CopyFrom(declare(name, y, symbolic))
    return model


def node_model(op_type, *inputs, outputs=1, opset=20, domain="", form="static", **attributes):
    """A model of one node, and its feeds. Float inputs are always fed.

    `form` is "static" (other inputs are constants), "symbolic" (so are they, but sizes are not)
    or "runtime" (sizes are symbolic, and every input is fed).
    """
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feeds = {n: x for n, x in arrays.items() if form == "runtime" or x.dtype.kind == "f"}
    constants = {name: x for name, x in arrays.items() if name not in feeds}
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    settings = {"constants": constants, "opset": opset, "symbolic": form != "static"}
    return make_model([node], feeds, results, **settings), feeds


def is_valid(model):
    """ONNX Runtime also runs models that ONNX's checker rejects."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def gradients(model, feeds, cotangents, wrt=None):
    """The differentiated model's outputs. It must pass ONNX's checker if the model does.

    It runs with ONNX Runtime's graph optimizer on, as it would for a user.
    """
    result = ortgrad.differentiate(model, of=list(cotangents), wrt=wrt)
    if is_valid(model):
        onnx.checker.check_model(result, full_check=True)
    return run_gradients(result, feeds | {f"{name}.grad": dy for name, dy in cotangents.items()})


def run_gradients(model, feeds):
    """`--through-cuda` puts a run on the GPU in its place."""
    return run(model, feeds, optimize=True)


def check_model(model, feeds, *, wrt=None, order=1, step=None, directions=3):
    """Compare gradients with central differences, for random cotangents and directions."""
    rng = np.random.default_rng(0)
    forward = run(model, None)
    expected = forward(feeds)
    wrt = wrt or [name for name, x in feeds.items() if x.dtype.kind == "f"]
    cotangents = {
        name: np.asarray(rng.standard_normal(y.shape), y.dtype)
        for name, y in expected.items()
        if y.dtype.kind == "f"
    }
    actual = gradients(model, feeds, cotangents, wrt)
    for name, y in expected.items():
        np.testing.assert_allclose(actual[name], y, rtol=1e-4, atol=1e-5, err_msg=name)
    for name in wrt:
        x, gradient = feeds[name], actual[f"{name}.grad"]
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype), name
        exact = all(array.dtype != np.float32 for array in (x, *expected.values()))
        h = step or (1e-6 if exact else 2e-3)
        for _ in range(directions):
            direction = rng.uniform(-1, 1, x.shape)
            up, down = (np.asarray(x + sign * h * direction, x.dtype) for sign in (1, -1))
            high, low = forward(feeds | {name: up}), forward(feeds | {name: down})
            numeric = sum(
                np.sum((high[y].astype(float) - low[y]) * dy) for y, dy in cotangents.items()
            )
            terms = gradient * (up.astype(float) - down)
            # Each output is off by a few roundings, which the difference does not cancel.
            sizes = [np.linalg.norm(expected[y].astype(float) * dy) for y, dy in cotangents.items()]
            noise = 8 * np.finfo(np.float64 if exact else np.float32).eps * (sum(sizes) + 1)
            bound = (1e-6 if exact else 3e-3) * np.linalg.norm(terms) + noise
            assert abs(numeric - terms.sum()) <= bound, (
                f"d/d{name}: finite differences give {numeric / (2 * h):.6g}, "
                f"the template {terms.sum() / (2 * h):.6g}"
            )
    if order > 1:
        first = _only_gradients(ortgrad.differentiate(model, of=list(cotangents), wrt=wrt), wrt)
        seeds = {f"d_{name}": dy for name, dy in cotangents.items()}
        settings = {"order": order - 1, "step": step, "directions": directions}
        check_model(first, feeds | seeds, wrt=[*wrt, *seeds], **settings)


def _only_gradients(model, wrt):
    """Keep the gradient outputs, with each `<name>.grad` renamed `d_<name>`."""
    del model.graph.output[: -len(wrt)]
    loaded = ir.from_proto(model)
    for value in (*loaded.graph.inputs, *loaded.graph.outputs):
        if value.name.endswith(".grad"):
            value.name = f"d_{value.name.removesuffix('.grad')}"
    return ir.to_proto(loaded)


def check_node(op_type, *inputs, wrt=None, order=2, step=None, forms=None, **settings):
    """Check one node's first and second derivatives, in each form of `node_model`."""
    for form in forms or ("static", "symbolic", "runtime"):
        model, feeds = node_model(op_type, *inputs, form=form, **settings)
        names = wrt and [f"x{position}" for position in wrt]
        check_model(model, feeds, wrt=names, order=order, step=step)


def check_against(reference, model, feeds, wrt=None, tolerance=1e-5):
    """Compare outputs and gradients with those of `reference`, a function of PyTorch tensors."""
    import torch

    wrt = wrt or [name for name, x in feeds.items() if x.dtype.kind == "f"]
    tensors = {name: torch.tensor(x, requires_grad=name in wrt) for name, x in feeds.items()}
    results = reference(*tensors.values())
    results = results if isinstance(results, tuple) else (results,)
    expected = dict(zip((output.name for output in model.graph.output), results, strict=True))
    rng = np.random.default_rng(0)
    cotangents = {
        name: np.asarray(rng.standard_normal(y.shape), y.detach().numpy().dtype)
        for name, y in expected.items()
        if y.requires_grad
    }
    derivatives = torch.autograd.grad(
        [expected[name] for name in cotangents],
        [tensors[name] for name in wrt],
        [torch.tensor(dy) for dy in cotangents.values()],
        materialize_grads=True,
    )
    expected |= {f"{name}.grad": d for name, d in zip(wrt, derivatives, strict=True)}
    actual = gradients(model, feeds, cotangents, wrt)
    for name, value in expected.items():
        np.testing.assert_allclose(
            actual[name], value.detach(), rtol=tolerance, atol=tolerance, err_msg=name, strict=True
        )
