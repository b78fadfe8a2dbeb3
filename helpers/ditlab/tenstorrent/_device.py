"""Run ttnn code on a card, on Tenstorrent's simulator, or on ttnn's own torch references."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ditlab.tenstorrent import _golden
from ditlab.tenstorrent._simulator import checked_settings
from ditlab.tenstorrent._ttnn import DRIVER, has_card, import_ttnn, quiet, simulator_library

TILE = 32
_L1_SMALL = 32 * 1024  # bytes in each core for the small tables of ops such as convolution
_BLACKHOLE_GRID = (13, 10)


@dataclass(frozen=True, repr=False)
class Session:
    """Where ttnn code runs.

    Attributes:
        ops: ttnn itself, or a view of it whose ops are their golden functions.
        put: turns a torch tensor into what `ops` takes: tiles of bfloat16, or of the type that a
            second argument names.
        get: turns a result back into a float32 torch tensor.
        on_card: whether a card does the computing.
        place: "card", "simulator" or "golden functions".
        device: ttnn's device, or None.
        grid: the cores that compute, across and down.
    """

    ops: Any
    put: Callable[..., Any]
    get: Callable[[Any], torch.Tensor]
    on_card: bool
    place: str = "golden functions"
    device: Any = None
    grid: tuple[int, int] = _BLACKHOLE_GRID

    def __repr__(self) -> str:
        return f"<ttnn on the {self.place}>"


@contextmanager
def _on_device(place: str) -> Iterator[Session]:
    ttnn, is_open = import_ttnn(), True
    device = ttnn.open_device(device_id=0, l1_small_size=_L1_SMALL)

    def check_open() -> None:  # ttnn may crash on a closed device
        if not is_open:
            raise ValueError("This session is closed. Open another, and call to_ttnn again.")

    def put(tensor: torch.Tensor, dtype: str = "bfloat16", *, on_host: bool = False) -> Any:
        check_open()
        plain = tensor.detach().cpu().contiguous()
        if on_host:  # for conv2d, which tiles and converts its weights itself
            return ttnn.from_torch(plain, dtype=ttnn.bfloat16)
        kind = getattr(ttnn, dtype)
        return ttnn.from_torch(plain, dtype=kind, layout=ttnn.TILE_LAYOUT, device=device)

    def get(tensor: Any) -> torch.Tensor:
        check_open()
        return ttnn.to_torch(tensor).as_subclass(torch.Tensor).float()

    try:
        grid = device.compute_with_storage_grid_size()
        yield Session(ttnn, put, get, place == "card", place, device, (grid.x, grid.y))
    finally:
        is_open = False
        ttnn.close_device(device)


@contextmanager
def open_session(card: bool | None = None) -> Iterator[Session]:
    """Yield a `Session`, whose `place` says where it runs. The device is closed whatever happens.

    That is a card if there is one; else the simulator, if TT_METAL_SIMULATOR names it; else the
    golden functions. `card=True` insists on a card, and `card=False` on the golden functions.
    """
    ttnn = import_ttnn()
    if card and not has_card():
        raise OSError(f"No Tenstorrent card was found in {DRIVER}. See docs/tenstorrent.md.")
    if card is not False and has_card():
        with quiet(TT_METAL_SIMULATOR=None), _on_device("card") as session:
            yield session
    elif card is None and (library := simulator_library()):
        with quiet(**checked_settings(library)), _on_device("simulator") as session:
            yield session
    else:
        yield Session(_golden.Ops(ttnn), _golden.put, _golden.get, False)
