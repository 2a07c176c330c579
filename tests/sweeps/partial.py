"""Telling which of an operator's samples fall back, when only some do."""

import torch

import ortgrad

_LISTED = 6


def falls_back(run):
    """Whether `run(wrap)` leaves anything to PyTorch, for the module that it wraps."""
    try:
        run(lambda module: ortgrad.ORTModule(module, fallback="never"))
    except ortgrad.UnsupportedError:
        return True
    return False


def _shown(x):
    if torch.is_tensor(x):
        kind = str(x.dtype if x.layout == torch.strided else x.layout).removeprefix("torch.")
        return f"{kind}{list(x.shape)}"
    if isinstance(x, list | tuple):
        return f"({', '.join(map(_shown, x))})"
    return getattr(x, "__name__", None) or " ".join(repr(x).split())[:60]


def _kind(x):
    if isinstance(x, list | tuple):
        return f"a sequence of {len(x)}"
    return f"a tensor of {x.dim()} axes" if torch.is_tensor(x) else type(x).__name__


def _type(x):
    return f"a tensor of {_shown(x).partition('[')[0]}" if torch.is_tensor(x) else _kind(x)


def arguments(args, kwargs):
    return {f"argument {i}": x for i, x in enumerate(args, 1)} | kwargs


def _conditions(chosen, others):
    """Each condition that all chosen samples meet: its rank, the others that meet it, its text."""
    for describe in (_type, _kind, _shown):
        for name in dict.fromkeys(name for sample in (*chosen, *others) for name in sample):

            def value(sample, name=name, describe=describe):
                return describe(sample[name]) if name in sample else "left out"

            values = list(dict.fromkeys(map(value, chosen)))
            if len(values) <= _LISTED:
                rest = [sample for sample in others if value(sample) in values]
                # A switch is the likeliest cause, and a tensor's exact shape the least likely.
                switch, shape = {*values} <= {"True", "False"}, any("[" in v for v in values)
                yield (
                    (shape, len(rest), not switch, len(values)),
                    rest,
                    f"{name} is {' or '.join(values)}",
                )


def which(samples, flags):
    """Describe the flagged samples, each a mapping of its arguments. Empty if all are flagged."""
    chosen, others = (
        [s for s, flag in zip(samples, flags, strict=True) if flag == wanted]
        for wanted in (True, False)
    )
    if not (chosen and others):
        return ""
    found = []
    while useful := [entry for entry in _conditions(chosen, others) if len(entry[1]) < len(others)]:
        _, others, words = min(useful, key=lambda entry: entry[0])
        found.append(words)
    if found:
        return f"{'some of those' if others else 'those'} where {', and '.join(found)}"
    return "such as " + ", ".join(f"{name}: {_shown(x)}" for name, x in chosen[0].items())
