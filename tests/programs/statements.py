"""The statements that random programs are made of.

A rule takes the draft and the name of a value, and returns an expression. It need not be valid:
the draft keeps only what eager runs in every call.
"""

from typing import NamedTuple

import torch


class Kinked(NamedTuple):
    """An expression that jumps, or whose derivative does, where `distance` is 0."""

    text: str
    operands: list
    distance: object  # A function of the operands' values.


class Edit(NamedTuple):
    text: str


SMOOTH = [
    "{}.tanh()", "{}.sigmoid()", "{}.sin()", "{}.cos()", "{}.erf()", "({} * 0.25).exp()", "-{}",
    "{}.square()", "{} ** 3", "{} * 0.3", "1.5 - {}", "{} / 3", "F.gelu({})", "F.silu({})",
    "F.gelu({}, approximate='tanh')", "F.softplus({})", "({}.square() + 1).log()",
    "({}.square() + 0.5).rsqrt()", "({}.square() + 0.5).sqrt()", "{0} * {0}.sigmoid()",
    "{0} * {0}.detach()",
]  # fmt: skip
KINKED_AT = {
    "{}.relu()": 0, "{}.abs()": 0, "F.leaky_relu({}, 0.1)": 0, "F.elu({})": 0,
    "{}.clamp(max=0.5)": 0.5, "{0} * ({0} > 0.25)": 0.25, "{0}.masked_fill({0} < -1, 2.0)": -1,
}  # fmt: skip
BINARY = ["{} + {}", "{} - {}", "{} * {}", "{} / ({}.square() + 1)", "torch.add({}, {}, alpha=2)"]
CHOICES = ["torch.maximum({}, {})", "torch.minimum({}, {})", "torch.where({0} > {1}, {0}, -{1})"]


def smooth(draft, v):
    return draft.pick(SMOOTH).format(v)


def kinked(draft, v):
    text = draft.pick(list(KINKED_AT))
    return Kinked(text.format(v), [v], lambda x: x - KINKED_AT[text])


def binary(draft, v):
    return draft.pick(BINARY).format(*draft.rng.sample([v, draft.partner(v)], 2))


def choice(draft, v):
    operands = [v, draft.partner(v)]
    return Kinked(draft.pick(CHOICES).format(*operands), operands, torch.sub)


def cast(draft, v):
    return f"{v}.to({draft.pick(draft.dtypes)})"


def view(draft, v):
    rank, axis = draft.rank(v), draft.axis(v)
    return v + draft.pick([
        f".permute({draft.rng.sample(range(rank), rank)})", f".transpose({axis}, -1)",
        f".flatten({axis})", ".reshape(-1)", f".reshape({v}.shape[::-1])",
        f".unflatten({axis}, ({draft.pick([2, 3])}, -1))", f".unsqueeze({axis})",
        f".unsqueeze(-1).expand(*{v}.shape, 3)", f".expand(2, *{v}.shape)", f".flip({axis})",
        f".select({axis}, {draft.pick([0, 1, -1])})", ".contiguous()", _slice(draft, v),
        _slice(draft, v), f".chunk(2, {axis})[-1]",
    ])  # fmt: skip


def _slice(draft, v):
    span = draft.pick(["1:", ":-1", "::2", "1::3", "2:-1:2", ":1", "-3:"])
    return f"[{':, ' * draft.rng.randrange(max(draft.rank(v), 1))}{span}]"


def split(draft, v):
    axis = draft.axis(v)
    return draft.pick([
        f"torch.mul(*{v}.chunk(2, {axis}))",
        f"torch.cat({v}.split([1, {v}.shape[{axis}] - 1], {axis})[::-1], {axis})",
    ])  # fmt: skip


def join(draft, v):
    parts = [v, draft.partner(v, broadcast=False), *[v] * draft.rng.randrange(2)]
    return f"torch.{draft.pick(['cat', 'stack'])}([{', '.join(parts)}], {draft.axis(v)})"


def pad(draft, v):
    amounts = [draft.pick([0, 1, 2, -1]) for _ in range(draft.pick([2, 4]))]
    return f"F.pad({v}, {amounts}, value={draft.pick([0.0, 0.5])})"


def edit(draft, v):
    target = v + draft.pick(["", ".mT", f".select({draft.axis(v)}, 0)", *[_slice(draft, v)] * 3])
    # A product is a new tensor, so it never overlaps the target.
    other = f"{draft.partner(target)} * 0.5"
    changes = [
        f"add_({other})",
        f"mul_({other})",
        f"copy_({other})",
        "mul_(2)",
        "zero_()",
        "tanh_()",
    ]
    return Edit(f"{target}.{draft.pick(changes)}")


def reduction(draft, v):
    axes = sorted(draft.rng.sample(range(draft.rank(v)), draft.pick([1, 1, 2])))
    name = draft.pick(["sum", "sum", "mean", "mean", "logsumexp", "var"])
    return f"{v}.{name}({axes}, keepdim={draft.pick([True, False])})"


def total(draft, v):
    return f"{v}.{draft.pick(['sum', 'mean'])}()"


def length(draft, v):
    axis = draft.axis(v)
    return Kinked(f"{v}.norm(dim={axis})", [v], lambda x: x.norm(dim=axis))


def extremum(draft, v):
    axis, sign = draft.axis(v), draft.pick([1, -1])
    name, keep = "max" if sign > 0 else "min", draft.pick([True, False])
    forms = [f"a{name}({{}})", f"{name}({{}}).values", f"{name}({{}}).indices"]
    text = f"{v}.{draft.pick(forms).format(f'{axis}, {keep}')}"
    text = draft.pick([text, text, f"torch.mul(*{v}.{name}({axis}, {keep}))"])
    return Kinked(
        text, [v], lambda x: (x * sign).topk(min(2, x.shape[axis]), axis)[0].diff(dim=axis)
    )


def softmax(draft, v):
    return f"{v}.{draft.pick(['softmax', 'log_softmax', 'cumsum'])}({draft.axis(v)})"


def norm(draft, v):
    name = draft.pick(["layer_norm", "rms_norm", "group_norm"])
    axis, form = (1, draft.pick([1, 2, 3])) if name == "group_norm" else (-1, f"{v}.shape[-1:]")
    count = draft.rng.randint(0, 1) if name == "rms_norm" else draft.pick([0, 2, 2])
    weights = [draft.input([draft.sizes(v)[axis]], like=v) for _ in range(count)]
    return f"F.{name}({', '.join([v, str(form), *weights])}, eps=0.01)"


def product(draft, v):
    *batch, inner = draft.sizes(v)
    weight = draft.input([*draft.pick([[], batch[:-1]]), inner, draft.size()], like=v)
    return draft.pick([f"{v} @ {weight}", f"{v} @ {weight}", f"{weight}.mT @ {v}.mT"]) + " * 0.25"


def gram(draft, v):
    return f"{v}.mT @ {v} * 0.125"


def linear(draft, v):
    width = draft.size()
    shapes = [[width, draft.sizes(v)[-1]], [width]][: draft.pick([1, 2, 2])]
    text = f"F.linear({', '.join([v, *(draft.input(shape, like=v) for shape in shapes)])})"
    activation = draft.pick(["{}", "F.gelu({})", "F.silu({})", "{}.tanh()", "{}.relu()"])
    if activation == "{}.relu()":
        return Kinked(activation.format(text), [text], lambda x: x)
    return activation.format(text)


def lookup(draft, v):
    sizes, axis = draft.sizes(v), draft.axis(v)
    form = draft.pick(["gather", "index_select", "embedding", "subscript"])
    if form == "gather":
        bounds, sizes[axis] = sizes[axis], draft.size()
        return f"{v}.gather({axis}, {draft.indices(sizes, bounds)})"
    if form == "index_select":
        return f"{v}.index_select({axis}, {draft.indices([draft.size()], sizes[axis])})"
    indices = draft.indices([draft.size() for _ in range(draft.pick([1, 2]))], sizes[0])
    return f"F.embedding({indices}, {v}.flatten(1))" if form == "embedding" else f"{v}[{indices}]"


# With how often each is tried.
RULES = {
    smooth: 8, kinked: 4, binary: 9, choice: 2, cast: 3, view: 9, split: 2, join: 2, pad: 2,
    edit: 6, reduction: 5, total: 0.5, length: 1, extremum: 4, softmax: 2, norm: 3, product: 2,
    gram: 0.5, linear: 3, lookup: 3,
}  # fmt: skip
