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
# NBVAL_IGNORE_OUTPUT
# Set-up. It installs only what is missing, so after `make lab` it does nothing.
import os
import subprocess
import sys
from glob import glob
from importlib.metadata import distributions

DITLAB_SOURCE = "{source}"  # @param {{type:"string"}}
if not any(distributions(name="ditlab")):
    source = os.environ.get("DITLAB_SOURCE") or DITLAB_SOURCE or max(["", *glob("ditlab-*.whl")])
    assert source, "Upload ditlab's wheel, or set DITLAB_SOURCE to a git address, folder or wheel."
    is_git = "://" in source and not source.startswith("git+") and not source.endswith(".whl")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    done = subprocess.run([*pip, "git+" * is_git + source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

import ditlab

ditlab.require({extras})"""
_BADGE = "[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]({})"


def repository() -> str:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    return settings["tool"]["ditlab"]["repository"].removesuffix("/").removesuffix(".git")


def standardise(notebook: NotebookNode, name: str, address: str) -> None:
    """Write the shared parts into a notebook. Its first cell keeps its `require` arguments."""
    notebook.metadata = NotebookNode(_METADATA)
    notebook.nbformat_minor = 5
    for number, cell in enumerate(notebook.cells):
        cell.id, cell.metadata = f"cell-{number}", NotebookNode()
    title, first = notebook.cells[0], next(c for c in notebook.cells if c.cell_type == "code")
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
    plain.metadata["jupytext"] = {"notebook_metadata_filter": "-all"}
    return jupytext.writes(plain, "md:myst")


def answers(notebook: NotebookNode) -> list[str]:
    """Return the code of the exercises' folded answers."""
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    folded = "\n".join(re.findall(r"<details>.*?</details>", prose, re.DOTALL))
    return re.findall(r"```python\n(.*?)```", folded, re.DOTALL)
