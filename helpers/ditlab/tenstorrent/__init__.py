"""Trace models with Tenstorrent's ttnn, and run them with it. See notebooks 05, 06 and 11."""

from ditlab._full_size import on_meta
from ditlab.tenstorrent._device import Session, open_session
from ditlab.tenstorrent._download import install_simulator, simulator_path
from ditlab.tenstorrent._golden import round_trip
from ditlab.tenstorrent._plan import plan
from ditlab.tenstorrent._ttnn import has_card, import_ttnn
from ditlab.tenstorrent.port._convert import to_ttnn
from ditlab.tenstorrent.tracing._show import dot_to_svg, show_svg
from ditlab.tenstorrent.tracing._trace import Trace, trace

__all__ = [
    "Session",
    "Trace",
    "dot_to_svg",
    "has_card",
    "import_ttnn",
    "install_simulator",
    "on_meta",
    "open_session",
    "plan",
    "round_trip",
    "show_svg",
    "simulator_path",
    "to_ttnn",
    "trace",
]
