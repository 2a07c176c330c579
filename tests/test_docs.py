import re

import pytest

from ortgrad.autodiff import registry
from tests.tables import DOCS, PAGES


@pytest.mark.parametrize("file", PAGES)
def test_a_generated_page_is_current(file):
    assert (DOCS / file).read_text() == PAGES[file](), "run `python -m tests.tables`"


def test_the_template_guide_runs(monkeypatch):
    monkeypatch.setattr(
        registry, "_templates", {k: dict(v) for k, v in registry._templates.items()}
    )
    samples = re.findall(r"```python\n(.*?)```", (DOCS / "templates.md").read_text(), re.DOTALL)
    scope = {}
    exec("\n".join(samples), scope)
    assert scope["x"].grad.tolist() == [1, 0]
