"""Show ipywidgets so that a static page stays tidy."""

from typing import Any

from IPython.display import display

_VIEW = "application/vnd.jupyter.widget-view+json"


def show_controls(widget: Any) -> None:
    """Display a widget. Where no kernel runs, as on GitHub, one line stands in for its repr."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    display({_VIEW: view, "text/plain": "(Run the notebook to see the controls.)"}, raw=True)
