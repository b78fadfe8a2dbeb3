"""Train a DiT on a folder of pictures. Notebook 03 teaches it; docs/training.md has the details."""

from ditlab.datasets._folder import Pictures, read_folder
from ditlab.datasets.emoji import emoji_folder
from ditlab.training._dit import diffusion_loss, train, variance_loss
from ditlab.training._loop import Trained, fit
from ditlab.training._new_dit import new_dit
from ditlab.training._optimizers import default_optimizers
from ditlab.training._run import Recipe

__all__ = [
    "Pictures",
    "Recipe",
    "Trained",
    "default_optimizers",
    "diffusion_loss",
    "emoji_folder",
    "fit",
    "new_dit",
    "read_folder",
    "train",
    "variance_loss",
]
