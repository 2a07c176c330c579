"""The text that `ortgrad train-graph` prints about what a folder will train."""

from __future__ import annotations

import re
from collections import defaultdict

from ortgrad.display import Table, plural
from ortgrad.export.folder import layout
from ortgrad.export.folder.accumulation import gradients_of
from ortgrad.export.folder.writing import FolderContents
from ortgrad.export.onnx_model.stored_tensors import fed_inputs
from ortgrad.graph.values import describe

_MAX_ROWS = 24


def summary(contents: FolderContents) -> str:
    graph, state = contents.train.graph, contents.state
    trained = {name: state[name] for name in gradients_of(graph)}
    groups = defaultdict(list)
    # In a long list, weights whose names differ only in numbers share a row.
    for name, data in trained.items():
        groups[re.sub(r"\d+", "*", name) if len(trained) > _MAX_ROWS else name, data.shape].append(
            name
        )
    rows = [
        (
            f"{pattern} ({len(names)})" if len(names) > 1 else names[0],
            str(list(shape)),
            f"{len(names) * trained[names[0]].size:,}",
        )
        for (pattern, shape), names in groups.items()
    ]
    lines = [Table(["weight", "shape", "parameters>"], rows[:_MAX_ROWS]).text()]
    if rest := sum(map(len, list(groups.values())[_MAX_ROWS:])):
        lines.append(f"and {rest:,} more")
    frozen = sum(x.const_value.nbytes for x in graph.initializers.values() if x.const_value)
    count = plural(sum(data.size for data in trained.values()), "parameter")
    batch = [x for x in fed_inputs(graph) if x.name not in state]
    lines += [
        "",
        f"It trains {count} in {plural(len(trained), 'weight')}; {_size(frozen)} stay frozen.",
        f"The state takes {_size(sum(data.nbytes for data in state.values()))}.",
        f"A batch has {', '.join(f'{x.name} {describe(x)}' for x in batch) or 'no arrays'}.",
    ]
    if layout.LOSS_SCALE in state:
        lines.append("Its gradients pass through float16, so the loss is scaled.")
    return "\n".join(lines)


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else plural(count, "byte")
