"""Executing the notebooks: `python -m tests.notebooks [--store] [NOTEBOOK ...]`."""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from ortgrad.files import write_whole

NOTEBOOKS = sorted((Path(__file__).parents[1] / "examples").glob("*.ipynb"))
_PATH = re.compile(r"(?<![\w<./])/(?:[\w.-]+/){2,}|\b[A-Z]:\\")


def faults(notebook):
    """What a reader should not find in a notebook's outputs, or should and does not."""
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    if [cell["execution_count"] for cell in cells] != list(range(1, len(cells) + 1)):
        yield "its cells did not run once each, in order"
    if not any("image/png" in output.get("data", {}) for output in outputs):
        yield "it has no plot"
    for output in outputs:
        text = "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))
        if output["output_type"] == "error" or output.get("name") == "stderr":
            yield f"it shows an error or a warning: {text or output}"
        elif _PATH.search(text):
            yield f"it shows a local path: {text}"


def execute(path):
    import nbclient
    import nbformat
    from traitlets.config import Config

    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
        local = {"transport": "ipc", "ip": f"{folder}/kernel"} if os.name == "posix" else {}
        nbclient.execute(notebook, cwd=folder, config=Config(KernelManager=local), **settings)
    return nbformat.writes(notebook) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", action="store_true", help="keep the new outputs")
    parser.add_argument("notebooks", nargs="*", type=Path, default=NOTEBOOKS)
    args = parser.parse_args()
    for path in args.notebooks:
        start = time.perf_counter()
        text = execute(path)
        if found := list(faults(json.loads(text))):
            sys.exit("\n".join(f"{path.name}: {fault}" for fault in found))
        if args.store:
            write_whole(path, text.encode())
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
