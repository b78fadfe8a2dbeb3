"""Train a DiT on a folder of pictures. Notebook 03 teaches it; docs/training.md has the details."""

from ditlab.training._emoji import emoji_folder
from ditlab.training._folder import Pictures, read_folder
from ditlab.training._loop import Trained, train
from ditlab.training._loss import diffusion_loss, variance_loss
from ditlab.training._new import new_dit
from ditlab.training._run import Recipe

__all__ = [
    "Pictures",
    "Recipe",
    "Trained",
    "diffusion_loss",
    "emoji_folder",
    "new_dit",
    "read_folder",
    "train",
    "variance_loss",
]
