"""Run notebooks from top to bottom, then save their outputs and their Markdown copies.

After the last cell, each exercise's check is tried on its right and wrong answers. A notebook that
fails is left as it was. The README's map of the course is written too.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jupytext
import nbformat
from course import NOTEBOOKS, ROOT, TEXT_COPIES, as_text, repository, standardise, with_map
from exercises import exercises, trials
from nbclient import NotebookClient

import ditlab

QUIET = {"DITLAB_PROGRESS": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "error"}
UNSET = ("DITLAB_OUTPUT", "TT_METAL_SIMULATOR")
ON_THE_SIMULATOR = ("11_draw_on_tenstorrent", "16_port_your_own_model")


def formatted(notebook: nbformat.NotebookNode, name: str) -> nbformat.NotebookNode:
    ruff = [sys.executable, "-m", "ruff", "format", f"--stdin-filename={NOTEBOOKS / name}.ipynb"]
    text = subprocess.check_output(ruff, input=nbformat.writes(notebook), encoding="utf-8")
    return nbformat.reads(text, as_version=4)


def run(notebook: nbformat.NotebookNode, name: str, **more: str) -> None:
    count, tried = len(notebook.cells), [*trials(notebook, name)]
    notebook.cells += [nbformat.v4.new_code_cell(trial.code) for trial in tried]
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(notebook, record_timing=False, coalesce_streams=True)
        client.store_widget_state = False
        env = {key: value for key, value in os.environ.items() if key not in UNSET}
        client.execute(cwd=folder, env=env | QUIET | {"DITLAB_PROFILE": "mini"} | more)
    for trial, cell in zip(tried, notebook.cells[count:], strict=True):
        trial.verify("".join(output.get("text", "") for output in cell.outputs))
    del notebook.cells[count:]


def keep_outputs(notebook: nbformat.NotebookNode, saved: nbformat.NotebookNode) -> None:
    new, old = ([c for c in one.cells if c.cell_type == "code"] for one in (notebook, saved))
    answers, saved_answers = ([e.answer for e in exercises(one)] for one in (notebook, saved))
    if [c.source for c in new] != [c.source for c in old] or answers != saved_answers:
        sys.exit("The code has changed too, so the notebook must run. Leave --prose-only out.")
    for cell, before in zip(new, old, strict=True):
        cell.update(outputs=before.outputs, execution_count=before.execution_count)


def refresh(name: str, from_text: bool, prose_only: bool) -> None:
    path, text_copy, start = (
        NOTEBOOKS / f"{name}.ipynb",
        TEXT_COPIES / f"{name}.md",
        time.perf_counter(),
    )
    notebook = jupytext.read(text_copy, fmt="md:myst") if from_text else nbformat.read(path, 4)
    standardise(notebook, name, repository())
    notebook = formatted(notebook, name)
    if prose_only:
        keep_outputs(notebook, nbformat.read(path, 4))
    elif name not in ON_THE_SIMULATOR:
        run(notebook, name)
    else:
        library = os.environ.get("TT_METAL_SIMULATOR") or ditlab.tenstorrent.simulator_path()
        if not Path(library).is_file():
            print(f"{name}: left as it was. Its outputs need the simulator: see `make simulator`.")
            return
        run(notebook, name, TT_METAL_SIMULATOR=str(library))
    standardise(notebook, name, repository())
    for target, text in ((path, nbformat.writes(notebook) + "\n"), (text_copy, as_text(notebook))):
        with ditlab.atomic(target) as draft:
            draft.write_text(text, encoding="utf-8")
    print(f"{name}: {time.perf_counter() - start:.0f} s, {path.stat().st_size // 1000} kB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""], help="such as 01; by default, all")
    parser.add_argument(
        "--from-text", action="store_true", help="take the cells from the Markdown copies"
    )
    parser.add_argument("--prose-only", action="store_true", help="keep the outputs; run nothing")
    args = parser.parse_args()
    files = TEXT_COPIES.glob("*.md") if args.from_text else NOTEBOOKS.glob("*.ipynb")
    names = sorted(file.stem for file in files if file.stem.startswith(tuple(args.prefixes)))
    if not names:
        parser.error(f"no notebook's name starts with {' or '.join(args.prefixes)}")
    for name in names:
        refresh(name, args.from_text, args.prose_only)
    readme = ROOT / "README.md"
    readme.write_text(with_map(readme.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
