"""What a notebook shows while it runs: progress bars, ipywidgets, claims, and no needless logs."""

import base64
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display
from tqdm import tqdm

from ditlab.common._files import data_path

_VIEW = "application/vnd.jupyter.widget-view+json"


def show_controls(widget: Any) -> None:
    """Display a widget. Where no kernel runs, as on GitHub, one line stands in for its repr."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    display({_VIEW: view, "text/plain": "(Run the notebook to see the controls.)"}, raw=True)


def wants_progress() -> bool:
    return os.environ.get("DITLAB_PROGRESS") != "0"


class TextBar(tqdm):
    """A bar that erases itself. A widget would come back from a saved notebook as an error."""

    def __init__(self, *args: Any, **options: Any) -> None:
        if hasattr(get_ipython(), "kernel"):
            options = {"file": _ErasingLine(), "ncols": 90, "position": 0, "leave": False} | options
        super().__init__(*args, **options)


class _ErasingLine:
    """Redraws with backspaces, which Jupyter applies to the saved text, so that none is left."""

    encoding, length = "utf-8", 0

    def write(self, text: str) -> None:
        if text.startswith("\r"):
            line = text.strip()
            print("\b" * self.length + line, end="", flush=True)
            self.length = len(line)


def progress_bar(title: str, total: int, show: bool, done: int = 0) -> Any:
    """Return a tqdm bar that leaves nothing behind. DITLAB_PROGRESS=0 turns all of them off."""
    show = show and wants_progress()
    return TextBar(desc=title, total=total, initial=done, leave=False, disable=not show)


def assert_claim(holds: Any, claim: str, *, strict: bool) -> None:
    """Assert a claim that was measured on a mini, if `strict`. Otherwise print how it fares."""
    if not strict:
        print(f"{'Holds' if holds else 'Does not hold'} here: {claim}")
    elif not holds:
        raise AssertionError(f"This no longer holds: {claim}")


@contextmanager
def muted(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    logger.disabled, before = True, logger.disabled
    try:
        yield
    finally:
        logger.disabled = before


def show_diagram(name: str) -> None:
    """Show one of the course's diagrams, such as "pipeline", in a notebook."""
    known = {path.stem: path for path in sorted(data_path("diagrams").glob("*.png"))}
    if name not in known:
        raise ValueError(f"There is no diagram {name!r}. Choose from {list(known)}.")
    png = base64.b64encode(known[name].read_bytes()).decode()
    output = {"image/png": png, "text/plain": f"<diagram: {name}>"}
    display(output, raw=True, metadata={"image/png": {"width": 780}})
