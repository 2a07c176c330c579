"""What the sweeps over PyTorch's samples share: outcomes, summaries, and runs that can resume."""

import json
import re
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import onnxruntime
import torch

# From best to worst. An outcome is that of the worst sample.
STATUSES = IN_ORT, FALLS_BACK, WRONG, CRASHES = "wholly in ORT", "falls back", "wrong", "crashes"


class Outcome(NamedTuple):
    status: str
    samples: int
    reasons: list[str]
    left: int = 0  # How many of the samples fall back, each in a call of its own.
    which: str = ""  # What distinguishes the samples that fall back.


def totals(outcomes):
    counts = Counter(found.status for found in outcomes.values())
    return {status: counts[status] for status in STATUSES}


def write(path, settings, heading, outcomes):
    summary = {
        "torch": torch.__version__,
        "onnxruntime": onnxruntime.__version__,
        **settings,
        "samples": sum(found.samples for found in outcomes.values()),
        "total": totals(outcomes),
        heading: {
            name: {"outcome": found.status, "samples": found.samples}
            | ({"samples that fall back": found.left} if found.status == FALLS_BACK else {})
            | ({"which": found.which} if found.which else {})
            | ({"reasons": found.reasons} if found.reasons else {})
            for name, found in sorted(outcomes.items())
        },
    }
    path.write_text(json.dumps(summary, indent=1) + "\n")


def add_arguments(parser):
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--journal", type=Path, help="keep outcomes here, and resume from them")
    parser.add_argument("--seconds", type=float, default=1e9, help="then exit with status 3")
    parser.add_argument("--write", action="store_true", help="write the summary in docs/sweeps")


def run(names, outcome, given):
    """Print each name that does not run wholly in ONNX Runtime, and return every outcome."""
    lines = given.journal.read_text() if given.journal and given.journal.exists() else ""
    outcomes = {name: Outcome(*rest) for name, _, *rest in map(json.loads, lines.splitlines())}
    deadline = time.monotonic() + given.seconds
    for name in names:
        if name in outcomes or not re.search(given.pattern, name):
            continue
        if (start := time.monotonic()) > deadline:
            sys.exit(3)
        found = outcomes[name] = outcome(name)
        if given.journal:
            with given.journal.open("a") as journal:
                print(json.dumps([name, round(time.monotonic() - start, 1), *found]), file=journal)
        if found.status != IN_ORT:
            share = f"{found.left} of {found.samples} {found.which}:" * (found.status == FALLS_BACK)
            print(name, found.status.upper(), share, *found.reasons, flush=True)
    print(totals(outcomes))
    return outcomes
