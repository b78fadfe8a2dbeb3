"""Pictures to train on: the bundled emoji, and the mini Flux's scenes.

Folders of your own are read here too, by what `ditlab.training` exports as `read_folder`.
"""

from ditlab.datasets import emoji, scenes

__all__ = ["emoji", "scenes"]
