"""The manual: its generated pages, its samples and its reference."""

import json
import re
import shlex
import sys
import types

import pytest
from torch import nn
from typer.testing import CliRunner

import ortgrad
from ortgrad.cli import app
from tests import notebooks
from tests.autodiff.conftest import private_registry  # noqa: F401
from tests.tables import DOCS, PAGES

SAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run_samples(page, **given):
    # Dynamo looks globals up by their module's name, and remembers the module that it found.
    name = f"samples_{len(sys.modules)}"
    samples = sys.modules[name] = types.ModuleType(name)
    text, scope = page.read_text(), vars(samples)
    scope.update(given)
    for match in SAMPLE.finditer(text):
        language, code = match.groups()
        if language == "python":
            above = "\n" * text.count("\n", 0, match.start(2))  # A traceback shows the page's line.
            exec(compile(above + code, page, "exec"), scope)
            continue
        lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", "").split("\n"))
        commands = list(filter(None, lines))
        for words in commands if all(words[0] == "ortgrad" for words in commands) else ():
            result = CliRunner().invoke(app, words[1:], catch_exceptions=False)
            assert result.exit_code == 0, result.output
    return scope


@pytest.mark.parametrize("file", PAGES)
def test_a_generated_page_is_current(file):
    assert (DOCS / file).read_text() == PAGES[file](), "run `python -m tests.tables`"


def test_the_template_guide_runs():
    assert run_samples(DOCS / "templates.md")["x"].grad.tolist() == [1, 0]


@pytest.mark.parametrize("path", notebooks.NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_clean_outputs(path):
    assert not list(notebooks.faults(json.loads(path.read_text(encoding="utf-8"))))


def test_the_reference_has_every_public_name():
    listed = re.findall(r":: ortgrad\.(\w+)[(\n]", (DOCS / "api.md").read_text())
    assert sorted(listed) == sorted(ortgrad.__all__)


def test_the_readme_s_one_line_wraps_a_model():
    scope = run_samples(DOCS.parent / "README.md", model=nn.Linear(2, 2))
    assert isinstance(scope["model"], ortgrad.ORTModule)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in sorted(DOCS.glob("*.md")) if SAMPLE.search(page.read_text())],
    ids=lambda page: page.name,
)
def test_a_page_s_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_samples(page)
