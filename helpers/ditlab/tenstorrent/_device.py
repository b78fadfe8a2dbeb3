"""Run ttnn code on a card where there is one, and otherwise on ttnn's own torch references."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ditlab.common._files import data_path
from ditlab.tenstorrent._ttnn import import_ttnn, quiet

_DRIVER = Path("/dev/tenstorrent")


def has_card() -> bool:
    """Say whether Tenstorrent's kernel driver has found a card."""
    return any(_DRIVER.glob("[0-9]*"))


def round_trip(tensor: torch.Tensor, dtype: Any) -> torch.Tensor:
    """Convert a tensor to tiles of a type such as `ttnn.bfloat8_b`, and back. Needs no card."""
    ttnn = import_ttnn()
    # ttnn packs tiles for a particular chip, so without one it must be told what to assume.
    chip = {"TT_METAL_MOCK_CLUSTER_DESC_PATH": str(data_path("tenstorrent/n150.yaml"))}
    with quiet(**({} if has_card() else chip)):
        plain = tensor.detach().float().cpu().contiguous()
        tiles = ttnn.from_torch(torch.atleast_2d(plain), dtype=dtype, layout=ttnn.TILE_LAYOUT)
        return ttnn.to_torch(tiles).as_subclass(torch.Tensor).reshape(tensor.shape).to(tensor)


@dataclass(frozen=True)
class Session:
    """Where ttnn code runs.

    Attributes:
        ops: ttnn itself on a card; otherwise a view of it whose ops are their golden functions.
        put: turns a torch tensor into what `ops` takes, in bfloat16.
        get: turns a result back into a float32 torch tensor.
        on_card: whether a card does the computing.
    """

    ops: Any
    put: Callable[[torch.Tensor], Any]
    get: Callable[[Any], torch.Tensor]
    on_card: bool


class _Golden:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        ttnn, found = import_ttnn(), getattr(self._module, name)
        if isinstance(found, ModuleType):
            return _Golden(found)
        is_op = isinstance(found, ttnn.decorators.Operation | ttnn.decorators.FastOperation)
        return ttnn.get_golden_function(found) if is_op else found


@contextmanager
def open_session(card: bool | None = None) -> Iterator[Session]:
    """Yield a `Session`, on the card if there is one. The card is closed whatever happens.

    `card=True` insists on a card, and `card=False` leaves it alone.
    """
    ttnn = import_ttnn()
    if card and not has_card():
        raise OSError(f"No Tenstorrent card was found in {_DRIVER}. See docs/tenstorrent.md.")
    if card is False or not has_card():
        yield Session(
            _Golden(ttnn), lambda x: x.detach().cpu().bfloat16(), torch.Tensor.float, False
        )
        return
    device = ttnn.open_device(device_id=0)

    def put(tensor: torch.Tensor) -> Any:
        plain = tensor.detach().cpu().contiguous()
        return ttnn.from_torch(plain, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)

    try:
        yield Session(ttnn, put, lambda x: ttnn.to_torch(x).as_subclass(torch.Tensor).float(), True)
    finally:
        ttnn.close_device(device)
