"""One progress bar for terminals and notebooks."""

import os
from typing import Any

from tqdm.auto import tqdm


def wants_progress() -> bool:
    return os.environ.get("DITLAB_PROGRESS") != "0"


def progress_bar(title: str, total: int, show: bool, done: int = 0) -> Any:
    """Return a tqdm bar that leaves nothing behind. DITLAB_PROGRESS=0 turns all of them off."""
    show = show and wants_progress()
    return tqdm(desc=title, total=total, initial=done, leave=False, disable=not show)
