"""Trace models with Tenstorrent's ttnn, and prepare them for a card. See notebooks 05 and 06."""

from ditlab._full_size import on_meta
from ditlab.tenstorrent._device import Session, has_card, open_session, round_trip
from ditlab.tenstorrent._ttnn import import_ttnn
from ditlab.tenstorrent.tracing._show import dot_to_svg, show_svg
from ditlab.tenstorrent.tracing._trace import Trace, trace

__all__ = [
    "Session",
    "Trace",
    "dot_to_svg",
    "has_card",
    "import_ttnn",
    "on_meta",
    "open_session",
    "round_trip",
    "show_svg",
    "trace",
]
