"""What a notebook shows while it runs: progress bars, ipywidgets, and no needless logs."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.display import display
from tqdm.auto import tqdm

_VIEW = "application/vnd.jupyter.widget-view+json"


def show_controls(widget: Any) -> None:
    """Display a widget. Where no kernel runs, as on GitHub, one line stands in for its repr."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    display({_VIEW: view, "text/plain": "(Run the notebook to see the controls.)"}, raw=True)


def wants_progress() -> bool:
    return os.environ.get("DITLAB_PROGRESS") != "0"


def progress_bar(title: str, total: int, show: bool, done: int = 0) -> Any:
    """Return a tqdm bar that leaves nothing behind. DITLAB_PROGRESS=0 turns all of them off."""
    show = show and wants_progress()
    return tqdm(desc=title, total=total, initial=done, leave=False, disable=not show)


@contextmanager
def muted(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    logger.disabled, before = True, logger.disabled
    try:
        yield
    finally:
        logger.disabled = before
