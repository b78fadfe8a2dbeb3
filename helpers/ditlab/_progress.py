"""One progress bar for terminals and notebooks."""

import os
from typing import Any

from tqdm.auto import tqdm


def progress_bar(title: str, total: int, show: bool, done: int = 0) -> Any:
    """Return a tqdm bar that leaves nothing behind. DITLAB_PROGRESS=0 turns all of them off."""
    show = show and os.environ.get("DITLAB_PROGRESS") != "0"
    return tqdm(desc=title, total=total, initial=done, leave=False, disable=not show)
