"""The private parts of Dynamo's tracer that ortgrad corrects. Each is looked up when it is used.

`tx` is Dynamo's InstructionTranslator for the frame being traced. A *variable* is a
VariableTracker, Dynamo's symbolic form of a Python value.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import fx

APPLY_FUNCTION = "variables.misc:AutogradFunctionVariable.call_apply"
REGISTER_HOOK = "variables.tensor:TensorVariable._method_register_hook"
WRITE_HOOKS = "side_effects:SideEffects.codegen_hooks"
DRAW = "variables.user_defined:call_random_fn"
MAKE_GENERATOR = "variables.misc:RandomClassVariable.call_function"
USE_GENERATOR = "variables.misc:RandomVariable.call_method"
FIND_METHOD = "variables.user_defined:UserDefinedObjectVariable.get_source_by_walking_mro"
FIND_IN_SUPER = "variables.misc:SuperVariable._resolved_getattr_and_source"
CALL_MODULE = "variables.nn_module:UnspecializedNNModuleVariable.call_function"
CALL_FUNCTION = "variables.functions:UserFunctionVariable.call_function"
CALL_SKIPPED = "variables.functions:SkipFunctionVariable.call_function"
CALL_TORCH = "variables.torch:TorchInGraphFunctionVariable.call_function"
ADD_NODE = "output_graph:SubgraphTracer.create_node"
CALL_METHOD = "variables.tensor:TensorVariable.call_method"
AS_ARGUMENT = "variables.user_defined:UserDefinedObjectVariable.as_proxy"
RUN_NODE = "utils:run_node"
READ_FROM_MODULE = "variables.nn_module:UnspecializedNNModuleVariable.var_getattr"
GETATTR = "variables.builtin:GetAttrBuiltinVariable._call_getattr"
ENTER_WITH = "symbolic_convert:InstructionTranslatorBase.setup_or_before_with"
STEP = "symbolic_convert:InstructionTranslatorBase.step"
CHECK_NEW_LEAVES = "output_graph:OutputGraph._check_requires_grad_intermediate_outputs"
READ_ATTRIBUTE = "side_effects:SideEffects.has_pending_mutation_of_attr"
STORE_ATTRIBUTE = "side_effects:SideEffects.store_attr"
CHANGE_COLLECTION = "side_effects:SideEffects.mutation"

_RENAMED = {"var_getattr": "tp_getattro_impl"}  # In PyTorch 2.14.
_GLOBAL_HOOKS = [
    f"_global_{kind}_hooks" for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
_guarded: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()


@functools.cache
def locate(path: str) -> tuple[Any, str]:
    """Return the module or class that holds a name, and the name, or raise LookupError."""
    module, _, names = path.partition(":")
    *owners, name = names.split(".")
    try:
        owner = functools.reduce(
            getattr, owners, importlib.import_module(f"torch._dynamo.{module}")
        )
        name = name if hasattr(owner, name) else _RENAMED[name]
        getattr(owner, name)
    except (ImportError, AttributeError, KeyError):
        raise LookupError(f"torch._dynamo.{module}.{names}") from None
    return owner, name


def _get(path: str) -> Any:
    return getattr(*locate(path))


def break_graph(reason: str) -> NoReturn:
    _get("exc:unimplemented")(gb_type=reason, context="", explanation="", hints=[])
    raise AssertionError(reason)


def skip_frame(reason: str) -> NoReturn:
    """From a backend, make Dynamo run the current frame uncompiled."""
    raise _get("exc:SkipFrame")(reason)


def call(tx: Any, function: Callable[..., Any], *constants: Any) -> Any:
    """Trace a call that the user did not write."""
    build = _get("variables.base:VariableTracker").build
    return build(tx, function).call_function(tx, [build(tx, x) for x in constants], {})


def call_instead(tx: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Trace a function of ours on the variables of the user's call."""
    return _get("variables.functions:UserFunctionVariable")(function).call_function(
        tx, args, kwargs
    )


def varies(variable: Any) -> bool:
    """Whether the variable is a symbolic number, which may change between calls."""
    return isinstance(variable, _get("variables.tensor:SymNodeVariable"))


def with_varying_integers(tx: Any, sequence: Any) -> Any:
    """A list of the same items, in which the integers that nothing has read yet are symbolic."""
    lazy, builder = (
        _get("variables.lazy:LazyVariableTracker"),
        _get("variables.builder:VariableBuilder"),
    )
    dynamic = torch.fx.experimental.symbolic_shapes.DimDynamic.DYNAMIC

    def varying(item: Any) -> Any:
        if issubclass(type(item), lazy) and not item.is_realized() and item.peek_type() is int:
            return builder(tx, item.source).wrap_symint(item.peek_value(), dynamic)
        return item

    return _get("variables.lists:ListVariable")([varying(item) for item in sequence.items])


def set_grad_enabled(tx: Any, enabled: bool) -> None:
    call(tx, torch._C._set_grad_enabled, enabled)


def _tensors(variables: Any) -> list[Any]:
    leaves: list[Any] = []
    _get("variables.base:VariableTracker").visit(leaves.append, variables)
    tensor = _get("variables.tensor:TensorVariable")
    return [x for x in leaves if isinstance(x, tensor)]


def nodes_of(sequence: Any) -> list[fx.Node]:
    """The graph's node for each tensor of a list."""
    return [x.as_proxy().node for x in sequence.items]


def requires_grad(variables: Any) -> bool:
    return any(x.requires_grad for x in _tensors(variables))


def is_on_cpu(variables: Any) -> bool:
    return all(x.device.type == "cpu" for x in _tensors(variables))


def in_transform() -> bool:
    """Whether a torch.func transform or forward-mode AD is active."""
    dual = torch.autograd.forward_ad._current_level >= 0
    return dual or torch._C._are_functorch_transforms_active()


def in_subgraph(tx: Any) -> bool:
    return tx.output.current_tracer.parent is not None


def scope() -> int:
    """The id of the subgraph being traced. It is greater than that of any enclosing subgraph."""
    return _get("variables.base:current_scope_id")()


def function_of(trace: Callable[..., Any]) -> Any:
    """A variable whose calls are traced by `trace`, which takes and returns variables."""
    return _get("variables.misc:LambdaVariable")(trace)


def context_of(leave: Callable[[], None]) -> Any:
    """A variable for a context manager that does nothing. Its exit is traced by `leave`."""

    class Context(_get("variables.ctx_manager:NullContextVariable")):  # type: ignore[misc]
        def exit(self, *arguments: Any) -> Any:
            leave()
            return super().exit(*arguments)

    return Context()


def constant(value: Any) -> Any:
    return _get("variables.constant:ConstantVariable").create(value)


def tuple_of(variables: list[Any]) -> Any:
    return _get("variables.lists:TupleVariable")(variables)


def computed_here(tx: Any, variables: Any) -> list[Any]:
    """The tensors and sizes inside the variables that the subgraph being traced has computed."""
    leaves: list[Any] = []
    visit, stored = _get("variables.base:VariableTracker").visit, tx.output.side_effects
    seen: dict[int, Any] = {}

    def collect(variable: Any) -> None:
        leaves.append(variable)
        # In PyTorch 2.11, `visit` cannot follow the attributes that traced code has assigned.
        visit(collect, stored.store_attr_mutations.get(variable), seen)

    visit(collect, variables, seen)
    kinds = _get("variables.tensor:TensorVariable"), _get("variables.tensor:SymNodeVariable")
    here = tx.output.current_tracer
    return [x for x in leaves if issubclass(type(x), kinds) and x.proxy.tracer is here]


def is_object_or_cell(variable: Any) -> bool:
    plain = _get("variables.user_defined:UserDefinedObjectVariable")
    return isinstance(variable, plain | _get("variables.misc:CellVariable"))


def is_collection(variable: Any) -> bool:
    paths = "lists:BaseListVariable", "dicts:ConstDictVariable"
    kinds = tuple(_get(f"variables.{path}") for path in paths)
    return isinstance(variable, kinds) or variable.python_type() is set


def is_new(variable: Any) -> bool:
    """Whether the traced code created the object."""
    return variable.mutation_type.scope > 0


def stays_empty(tx: Any, collection: Any) -> bool:
    """Whether the collection is empty now, and was empty when the traced call began."""
    effects = tx.output.side_effects
    real = (x for x in effects.keepalive if effects.id_to_variable.get(id(x)) is collection)
    return not collection.items and not any(real)


def attribute(tx: Any, owner: Any, name: str) -> Any:
    """The variable that an object's attribute or a cell holds. None if there is none."""
    if isinstance(owner, _get("variables.misc:CellVariable")):
        return tx.output.side_effects.load_cell(owner)
    exists = owner.call_obj_hasattr(tx, name).as_python_constant()
    return getattr(owner, locate(READ_FROM_MODULE)[1])(tx, name) if exists else None


def tracked(tx: Any, value: Any) -> Any:
    """The variable by which Dynamo follows changes to a real object, if there is one."""
    return tx.output.side_effects.id_to_variable.get(id(value))


def track_attribute(tx: Any, owner: Any, name: str) -> Any:
    source = _get("source:AttrSource")(owner.source, name)
    build = _get("variables.base:VariableTracker").build
    return build(tx, getattr(owner.value, name), source).realize()


def stored_attributes(tx: Any) -> dict[tuple[Any, str], Any]:
    """What the traced code has assigned so far, by the owner's variable and the name."""
    stores = tx.output.side_effects.store_attr_mutations.items()
    return {(owner, name): x for owner, names in stores for name, x in names.items()}


def sets_flag(tx: Any, owner: Any, name: str) -> bool:
    """Whether an attribute that was absent, None or False is now set. Guards its old state."""
    if owner.source is None or not hasattr(owner, "value"):
        return False
    new = stored_attributes(tx)[owner, name]
    old = inspect.getattr_static(owner.value, name, None)
    if (old is not None and old is not False) or is_same(constant(old), new):
        return False
    if hasattr(owner.value, name):
        _guard(_get("source:AttrSource")(owner.source, name), "CONSTANT_MATCH")
    elif "attr" in inspect.signature(_get("guards:GuardBuilder").HASATTR).parameters:
        _guard(owner.source, "HASATTR", attr=name)
    else:  # PyTorch 2.11 takes the name from the source.
        _guard(_get("source:AttrSource")(owner.source, name), "HASATTR")
    return True


def real_module(variable: Any) -> torch.nn.Module | None:
    """The real module behind a variable, if Dynamo has realized the variable as a module."""
    variable = variable.unwrap()
    kind = _get("variables.nn_module:UnspecializedNNModuleVariable")
    return variable.value if issubclass(type(variable), kind) else None


def torch_class(variable: Any) -> type | None:
    """The class, if the variable is one that Dynamo treats as an operator, such as Parameter."""
    operator = issubclass(type(variable), _get("variables.torch:TorchInGraphFunctionVariable"))
    return variable.value if operator and isinstance(variable.value, type) else None


def is_same(first: Any, second: Any) -> bool:
    """Whether two variables hold the same value. None for `first` means a missing attribute."""
    if first is None:
        return isinstance(second, _get("variables.misc:DeletedVariable"))
    first, second = first.realize(), second.realize()
    constant = _get("variables.constant:ConstantVariable")
    if isinstance(first, constant) and isinstance(second, constant):
        return type(first.value) is type(second.value) and first.value == second.value
    return first is second


def defer_hook(tx: Any, tensor: Any, listen: Callable[..., Any], method: str, hook: Any) -> Any:
    """Add `listen(tensor, method)` to the graph, and keep the hook for `write_hooks`."""
    proxy = tx.output.create_proxy("call_function", listen, (tensor.as_proxy(), method), {})
    token = _get("variables.builder:wrap_fx_proxy")(tx, proxy)
    new = _get("variables.base:ValueMutationNew")()
    handle = _get("variables.user_defined:RemovableHandleVariable")(mutation_type=new)
    tx.output.side_effects.register_hook(token, hook, handle, method)
    return handle


def write_hooks(effects: Any, code: Any, bind: Callable[..., Any]) -> None:
    """Emit bytecode that calls `bind(token, hook)` after the graph, to get each hook's handle."""
    for token, hook, handle, _ in effects.tensor_hooks.values():
        code.add_push_null(lambda: code.load_import_from(bind.__module__, bind.__name__))
        code.foreach([token, hook])
        code.call_function(2, False)
        code.add_cache(handle)


def frame_in_progress() -> Any:
    """From a backend, return the translator of the frame being compiled."""
    return _get("symbolic_convert:InstructionTranslator").current_tx()


def frames(tracer: Any) -> Iterator[Any]:
    """The translators of the calls in progress, from the innermost."""
    tx = tracer.output_graph.current_tx
    while tx is not None:
        yield tx
        tx = tx.parent


def handles_errors(tx: Any) -> bool:
    """Whether an error here would meet an `except`, a `finally` or an unknown `__exit__`."""
    entry = tx.current_instruction.exn_tab_entry
    while entry is not None:
        start = tx.indexof[entry.target]
        steps = [step.opname for step in tx.instructions[start : start + 2]]
        if steps[0] == "PUSH_EXC_INFO" and "WITH_EXCEPT_START" not in steps:
            return True
        entry = entry.target.exn_tab_entry
    return bool(tx.active_generic_context_managers)


def file_of(tx: Any) -> str:
    return tx.f_code.co_filename


def name_of(tx: Any) -> str:
    return tx.f_code.co_qualname


def current(tx: Any) -> Any:
    """The translator of the innermost call in progress."""
    return tx.output.current_tx


def callee(function: Any) -> tuple[Any, list[Any]]:
    """What a variable calls, and the variable that it is bound to, if any."""
    if isinstance(function, _get("variables.functions:UserFunctionVariable")):
        return function.fn, function.self_args()
    return function.value, []


def specialize_element(tx: Any, tensor: Any) -> Any:
    """Return the one element of an input tensor as a constant, and guard on its value."""
    tensor = tensor.realize()
    if tensor.source is None or tensor.proxy.node.meta["example_value"]._version:
        break_graph("a switch in a tensor that this call has set")
    _guard(_get("source:CallMethodItemSource")(tensor.source), "EQUALS_MATCH")
    scope = {"G": tx.output.global_scope, "L": tx.output.local_scope}
    return constant(tensor.source.get_value(scope, {}, {}).item())


def generator_input(generator: Any) -> fx.Proxy:
    """Make a `torch.Generator` an input of the graph, so that each call may bring another."""
    tracer = _get("symbolic_convert:InstructionTranslator").current_tx().output.root_tracer
    source = generator.source
    for node in tracer.graph.find_nodes(op="placeholder"):
        if getattr(node.meta.get("grapharg"), "source", None) == source:
            return fx.Proxy(node, tracer)
    _guard(source, "TYPE_MATCH")
    # The dispatcher creates a new Python wrapper for a generator, so the seed identifies the
    # example.
    example = torch.Generator(generator.value.device)
    example.manual_seed(id(example))
    proxy = tracer.create_graph_input("generator", None, example, source=source)
    argument = _get("variables.builder:GraphArg")
    proxy.node.meta["grapharg"] = argument(source, example, False, None, is_tensor=False)
    return proxy


def _needs_guard(tx: Any, key: Any) -> bool:
    """True the first time that the graph being traced asks about this key."""
    seen = _guarded.setdefault(tx.output.root_tracer, set())
    return not (key in seen or seen.add(key))  # type: ignore[func-returns-value]


def _guard(source: Any, kind: str, **details: Any) -> None:
    check = getattr(_get("guards:GuardBuilder"), kind)
    check = functools.partial(check, **details) if details else check
    _get("guards:install_guard")(source.make_guard(check))


def _guard_absent(names: Any, name: str) -> None:
    if hasattr(_get("guards:GuardBuilder"), "DICT_NOT_CONTAINS"):
        _guard(names, "DICT_NOT_CONTAINS", key=name)
    else:  # PyTorch 2.11.
        _guard(names, "DICT_CONTAINS", key=name, invert=True)


def guard_methods(tx: Any, instance: Any, names: Sequence[str]) -> None:
    """Compile again if one of these methods is later replaced in the instance's class."""
    owner, source = type(instance.value), instance.cls_source
    for name in names:
        if source is None or not _needs_guard(tx, (owner, name)):
            continue
        method, attribute = inspect.getattr_static(owner, name, None), _get("source:AttrSource")
        if inspect.isfunction(method):
            _guard(attribute(source, name), "CLOSURE_MATCH")
        elif isinstance(method, classmethod):
            _guard(attribute(attribute(source, name), "__func__"), "CLOSURE_MATCH")
        elif name not in vars(owner):  # Dynamo guards against an override in every other class.
            _guard_absent(_get("source:TypeDictSource")(source), name)


def guard_super(tx: Any, parent: Any, name: str) -> None:
    """Compile again if a class that `super()` skipped later defines the name."""
    instance, start = parent.objvar, parent.typevar.as_python_constant()
    owner = instance.python_type()
    if instance.source and start in owner.__mro__ and _needs_guard(tx, (owner, start, name)):
        order = _get("source:TypeMROSource")(_get("source:TypeSource")(instance.source))
        for index in range(owner.__mro__.index(start) + 1, len(owner.__mro__)):
            if name in vars(owner.__mro__[index]):
                return
            names = _get("source:TypeDictSource")(_get("source:GetItemSource")(order, index))
            _guard_absent(names, name)


def guard_tensor_method(tx: Any, name: str) -> None:
    if inspect.isroutine(getattr(torch.Tensor, name, None)) and _needs_guard(tx, name):
        attribute = _get("source:AttrSource")
        _guard(attribute(attribute(tx.import_source("torch"), "Tensor"), name), "ID_MATCH")


def guard_global_hooks(tx: Any) -> None:
    if _needs_guard(tx, "global hooks"):
        module = tx.import_source("torch.nn.modules.module")
        for name in _GLOBAL_HOOKS:
            _guard(_get("source:AttrSource")(module, name), "SEQUENCE_LENGTH")


def guard_forward_mode() -> None:
    _guard(_get("source:GlobalStateSource")(), "DUAL_LEVEL")


def forget_matched_sizes(output: Any, result: Any) -> None:
    """Drop the unbacked sizes that the result does not have.

    PyTorch 2.13 breaks the graph at `x[mask, y[mask]]`, which makes two sizes and returns only one.
    """
    shown = {size.node._expr for size in result.shape if isinstance(size, torch.SymInt)}
    pending = output.shape_env.pending_fresh_unbacked_symbols
    pending[:] = [symbol for symbol in pending if symbol in shown]


def specialized_sizes(tx: Any) -> tuple[Any, ...]:
    """The values of the symbolic sizes that the graph being traced has specialized on."""
    return tuple(x for x in tx.output.shape_env.replacements.values() if x.is_Integer)


def has_loop(tx: Any) -> bool:
    """Whether the frame's code jumps backwards, or holds a comprehension."""
    jumps = (x for x in tx.instructions if x.target and tx.indexof[x.target] <= tx.indexof[x])
    inner = (x.co_name for x in tx.f_code.co_consts if inspect.iscode(x))
    return any(jumps) or any(name in ("<listcomp>", "<genexpr>") for name in inner)


def specialize_number(number: Any) -> Any:
    """Return a symbolic number's current value, and guard on it."""
    return torch.fx.experimental.symbolic_shapes.guard_scalar(number)


def is_negative(number: Any) -> bool:
    """Whether the number is negative, with a guard on that. False if it depends on the data."""
    return torch.fx.experimental.symbolic_shapes.guard_or_false(number < 0)


def with_legacy_backward_hook(module: Any) -> torch.nn.Module | None:
    """A layer with a hook from `register_backward_hook`, if there is one."""
    layers = module.modules() if isinstance(module, torch.nn.Module) else ()
    shared = torch.nn.modules.module
    everywhere = shared._global_backward_hooks and shared._global_is_full_backward_hook is False
    for layer in layers:
        if everywhere or (layer._backward_hooks and layer._is_full_backward_hook is False):
            return layer
    return None


def mode_restorer(graph: fx.Graph) -> Callable[[], None]:
    """Return a function that ends the transforms and modes that a failed run of `graph` left on."""
    last = {getattr(node.target, "__name__", ""): node for node in graph.nodes}
    undo: list[Callable[[], object]] = []
    with contextlib.suppress(AttributeError):
        if any(name.endswith("_increment_nesting") for name in last):
            transforms = torch._C._functorch
            depth = transforms.get_dynamic_layer_stack_depth()
            undo.append(lambda: transforms.pop_dynamic_layer_stack_and_undo_to_depth(depth))
    # The graph's last call of each setter is the one that restores the mode.
    for name in _SETTERS:
        if name in last:
            undo.append(functools.partial(_evaluate, last[name]))

    def restore() -> None:
        for step in undo:
            with contextlib.suppress(RuntimeError):  # The run had not reached that mode.
                step()

    return restore


_SETTERS = (
    "_sdpa_kernel", "_set_fwd_grad_enabled", "_saved_tensors_hooks_enable",
    "set_inplace_requires_grad_allowed", "_set_deterministic_algorithms", "_exit_dual_level",
)  # fmt: skip


def _evaluate(node: Any) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), _evaluate)
    return node.target(*args, **kwargs)
