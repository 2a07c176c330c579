"""The public interface as plain data."""

import dataclasses
import importlib
import inspect

import typer

import ortgrad
from ortgrad.cli import app

# Users get instances of these, and never import them.
RESULTS = {
    "ortgrad.checking.result": ["CheckResult", "Row", "Culprit"],
    "ortgrad.module.report": ["Report", "GraphReport"],
    "ortgrad.module.profile": ["Profile", "Timing"],
    "ortgrad.graph.builder": ["Builder"],
}


def _parameters(function):
    """Each as its name, its kind, and the text of its default if it has one."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _classes():
    found = {name: getattr(ortgrad, name) for name in ortgrad.__all__}
    for module, names in RESULTS.items():
        found |= {name: getattr(importlib.import_module(module), name) for name in names}
    return {name: kind for name, kind in found.items() if inspect.isclass(kind)}


def _members(kind):
    """A class's members, without those inherited from other libraries."""
    own = [base for base in reversed(kind.__mro__) if base.__module__.startswith("ortgrad")]
    members = {name: member for base in own for name, member in vars(base).items()}
    if dataclasses.is_dataclass(kind):
        members |= {field.name: None for field in dataclasses.fields(kind)}
    members |= dict.fromkeys(getattr(kind, "__members__", ()))
    called = ("__init__", "__call__") if kind.__name__ in ortgrad.__all__ else ()
    return {name: m for name, m in members.items() if not name.startswith("_") or name in called}


def describe():
    public = {name: getattr(ortgrad, name) for name in ortgrad.__all__}
    members = {
        f"{name}.{key}": member
        for name, kind in _classes().items()
        for key, member in _members(kind).items()
    }
    everything = public | members
    commands = typer.main.get_command(app).commands
    return {
        "names": sorted(everything),
        "signatures": {n: _parameters(f) for n, f in everything.items() if inspect.isfunction(f)},
        "bases": {
            name: [base.__name__ for base in kind.__mro__[1:]]
            for name, kind in public.items()
            if inspect.isclass(kind) and issubclass(kind, Exception)
        },
        "commands": {
            name: {
                "arguments": [p.name for p in command.params if p.param_type_name == "argument"],
                "flags": [
                    flag
                    for p in command.params
                    if p.param_type_name == "option"
                    for flag in (*p.opts, *p.secondary_opts)
                ],
                "required": [p.opts[0] for p in command.params if p.required],
            }
            for name, command in commands.items()
        },
    }
