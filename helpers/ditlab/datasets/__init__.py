"""Pictures to train on: a folder of your own, the bundled emoji, and the mini Flux's scenes."""

from ditlab.datasets import emoji, scenes
from ditlab.datasets._folder import Pictures, read_folder

__all__ = ["Pictures", "emoji", "read_folder", "scenes"]
