"""Sphinx's settings. The source folder is the repository, so links work as they do in a clone."""

project = "ortgrad"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
include_patterns = ["docs/*.md", "examples/*.ipynb"]
root_doc = "docs/index"

nb_execution_mode = "off"  # They are shown as they are stored.
myst_heading_anchors = 3
default_role = "code"
add_module_names = False
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_ivar = True

html_theme = "furo"
html_title = project
html_show_copyright = html_copy_source = False

CONTENTS = {
    "Training": ["wrapper", "checking", "report", "train-step", "gpu", "from-ortmodule"],
    "ONNX files": ["differentiate", "gradient-files", "training-files", "lora", "templates"],
    "Fine-tuning files": ["trainer", "fused-operators", "webgpu"],
    "Notebooks": ["../examples/*"],
    "Speed": ["performance", "skipping", "signals", "kernels"],
    "Reference": ["api", "commands", "operators", "models", "limits"],
    "Development": ["contributing", "architecture"],
}


def add_contents(app, page, source):
    """Kept out of the page itself, where a plain Markdown viewer would show it as code."""
    for caption, pages in CONTENTS.items() if page == root_doc else ():
        options = [":hidden:", ":glob:", f":caption: {caption}"]
        source[0] += "\n".join(["", "```{toctree}", *options, "", *pages, "```", ""])


def setup(app):
    app.connect("source-read", add_contents)
