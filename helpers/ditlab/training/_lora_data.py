"""What a LoRA trains on: pictures and prompts, encoded once."""

import os
import random
import warnings
from collections.abc import Iterable, Sequence
from itertools import batched, product
from typing import Any, NamedTuple

import torch
from PIL import Image

from ditlab.common._images import upright
from ditlab.common._output import progress_bar
from ditlab.datasets import scenes
from ditlab.datasets._folder import Pictures, read_folder
from ditlab.flux._inputs import STEP, check_size, pack, prompt_list
from ditlab.flux._pipeline import settings_of
from ditlab.vae import encode


class Examples(NamedTuple):
    """Packed latents (n, rows, columns, 4 * channels). The texts have a last row, for no prompt."""

    latents: torch.Tensor
    states: torch.Tensor
    pooled: torch.Tensor


def examples_of(pipe: Any, pictures: Any, prompts: Any, progress: bool) -> Examples:
    if isinstance(pictures, str | os.PathLike):
        settings = settings_of(pipe)  # the mini's subjects fill its smallest size
        side = settings.sides[0] if settings.sides else settings.side
        pictures = read_folder(pictures, side, progress=progress)
    images = pictures.images if isinstance(pictures, Pictures) else pictures
    images = list(images) if isinstance(images, Iterable) else []
    if not images or not all(isinstance(one, Image.Image) for one in images):
        raise ValueError("pictures must be a folder, or a list of one or more PIL images.")
    images = [upright(one) for one in images]
    if len(sizes := sorted({one.size for one in images})) > 1:
        raise ValueError(
            f"The pictures must have one size, not {sizes[:4]}. Pass their folder, and they are "
            "cropped to one."
        )
    check_size(images[0].height, images[0].width)
    texts = _texts(pipe, _prompts_for(pictures, len(images), prompts))
    return Examples(
        torch.from_numpy(pack(encode(pipe.vae, images, progress=progress).numpy())), *texts
    )


def _prompts_for(pictures: Any, count: int, prompts: Any) -> list[str]:
    captions = pictures.captions if isinstance(pictures, Pictures) else [None] * count
    if prompts is None:
        if not isinstance(pictures, Pictures):
            raise ValueError("Pass prompts, or a folder with a .txt caption beside each picture.")
        if bare := [p.name for p, text in zip(pictures.paths, captions, strict=True) if not text]:
            raise ValueError(
                f"No .txt caption lies beside {', '.join(bare[:10])}. Add one, or pass a prompt "
                "for the pictures that have none."
            )
    elif not isinstance(prompts, str):
        if len(given := prompt_list(prompts)) != count:
            raise ValueError(f"There are {count} pictures but {len(given)} prompts.")
        if any(old not in (None, new) for old, new in zip(captions, given, strict=True)):
            warnings.warn("The list of prompts is used, and not the .txt captions.", stacklevel=4)
        return given
    elif all(captions):
        warnings.warn(f"Every picture has a .txt caption, so {prompts!r} is unused.", stacklevel=4)
    return [caption or prompts for caption in captions]


@torch.no_grad()
def _texts(pipe: Any, prompts: Sequence[str]) -> list[torch.Tensor]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This model never learned")  # it is about to
        parts = [pipe.encode_prompt(list(some))[:2] for some in batched([*prompts, ""], 16)]
    return [torch.cat(column).cpu() for column in zip(*parts, strict=True)]


def kept_examples(pipe: Any, keep: Any, new: Examples, progress: bool) -> Examples | None:
    """Return the model's own pictures of the prompts to keep, at the size of the new ones."""
    if keep is None:
        is_mini = {*scenes.known_words()} <= {*(settings_of(pipe).words or ())}
        pairs, rng = product(scenes.SUBJECTS, scenes.SETTINGS), random.Random(0)
        sizes = [None, *scenes.SIZES]
        keep = [scenes.describe(*pair, rng.choice(sizes), rng) for pair in pairs if is_mini]
    if isinstance(keep, list | tuple) and not keep:
        return None
    states, pooled = _texts(pipe, prompts := prompt_list(keep))
    _, rows, columns, _ = new.latents.shape
    generator, drawn = torch.Generator().manual_seed(0), []
    pipe.set_progress_bar_config(disable=True)
    with progress_bar("Drawing what to keep", len(prompts), progress) as bar:
        for some in torch.arange(len(prompts)).split(max(1, 2048 // (rows * columns))):
            drawn += pipe(
                prompt_embeds=states[some].to(pipe.device),
                pooled_prompt_embeds=pooled[some].to(pipe.device),
                height=STEP * rows,
                width=STEP * columns,
                num_inference_steps=min(settings_of(pipe).steps, 8),
                generator=generator,
                output_type="latent",
            ).images
            bar.update(len(some))
    return Examples(torch.stack(drawn).float().cpu().unflatten(1, (rows, columns)), states, pooled)
