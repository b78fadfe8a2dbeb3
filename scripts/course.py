"""What all notebooks share: their first cell, their badge, and their Markdown copies."""

import re
import tomllib
from pathlib import Path

import jupytext
from nbformat import NotebookNode

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = ROOT / "notebooks"
TEXT_COPIES = NOTEBOOKS / "text"

_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
}
_SET_UP = """\
# @title Set-up: install whatever is missing
import os
from glob import glob
from importlib.metadata import distributions

DITLAB_SOURCE = "{source}"  # @param {{type:"string"}}
if not any(distributions(name="ditlab")):
    source = os.environ.get("DITLAB_SOURCE") or DITLAB_SOURCE or max(["", *glob("ditlab-*.whl")])
    assert source, "Upload ditlab's wheel, or set DITLAB_SOURCE to a git address, folder or wheel."
    if "://" in source and not source.endswith(".whl"):
        source = "git+" + source.removeprefix("git+")
    %pip install --quiet --no-deps "{{source}}"

import ditlab

ditlab.require({extras})"""
UNCOMPARED, FOLDED = "nbval-ignore-output", "hide-input"  # cell tags
_BADGE = "[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]({})"


def repository() -> str:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    return settings["tool"]["ditlab"]["repository"].removesuffix("/").removesuffix(".git")


def _cell_metadata(tags: list[str]) -> NotebookNode:
    """The site folds a cell by its tag. Colab and JupyterLab each want an entry of their own."""
    folded = {"cellView": "form", "jupyter": {"source_hidden": True}} if FOLDED in tags else {}
    return NotebookNode({**folded, "tags": tags} if tags else {})


def standardise(notebook: NotebookNode, name: str, address: str) -> None:
    """Write the shared parts into a notebook. Its first cell keeps its `require` arguments."""
    notebook.metadata = NotebookNode(_METADATA)
    notebook.nbformat_minor = 5
    title, first = notebook.cells[0], next(c for c in notebook.cells if c.cell_type == "code")
    first.metadata.tags = [FOLDED, UNCOMPARED]
    for number, cell in enumerate(notebook.cells):
        cell.id, cell.metadata = f"cell-{number}", _cell_metadata(cell.metadata.get("tags", []))
    call = re.search(r"ditlab\.require\((.*)\)$", first.source)
    if not call:
        raise ValueError(f"The first code cell of {name} must end with ditlab.require(...).")
    first.source = _SET_UP.format(source=address and f"git+{address}", extras=call[1])
    title.source = re.sub(r"\n\n\[!\[Open in Colab.*", "", title.source)
    if address.startswith("https://github.com/"):
        colab = address.replace("github.com", "colab.research.google.com/github")
        title.source += "\n\n" + _BADGE.format(f"{colab}/blob/main/notebooks/{name}.ipynb")


def as_text(notebook: NotebookNode) -> str:
    plain = NotebookNode({**notebook, "metadata": {**_METADATA}})
    plain.metadata["jupytext"] = {
        "notebook_metadata_filter": "-all",
        "cell_metadata_filter": "tags,-all",
    }
    return jupytext.writes(plain, "md:myst")


def answers(notebook: NotebookNode) -> list[str]:
    """Return the code of the exercises' folded answers."""
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    folded = "\n".join(re.findall(r"<details>.*?</details>", prose, re.DOTALL))
    return re.findall(r"```python\n(.*?)```", folded, re.DOTALL)
