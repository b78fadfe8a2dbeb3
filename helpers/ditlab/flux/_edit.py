"""diffusers' image-to-image and inpainting pipelines, with a model's own defaults and checks."""

import copy
import warnings
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image

from ditlab.common._checks import finite_number
from ditlab.common._images import read_masks, upright
from ditlab.flux._inputs import STEP
from ditlab.flux._pipeline import Checked, check_pipeline, settings_of, tidy_progress


class _Editing(Checked):
    def _prepared(self, given: dict[str, Any]) -> dict[str, Any]:
        if "strength" in given and finite_number("strength", given["strength"], 0, 1) == 0:
            raise ValueError("strength must be above 0, which would leave the picture as it is.")
        given["image"], size = _checked("image", given.get("image"), upright)
        if isinstance(self, diffusers.FluxInpaintPipeline):
            given["mask_image"], other = _checked(
                "mask_image",
                given.get("mask_image"),
                lambda mask: Image.fromarray(np.uint8(255 * read_masks(mask)[0])),
            )
            if abs(size[0] * other[1] / (size[1] * other[0]) - 1) > 0.01:
                raise ValueError(
                    f"The mask's height and width are {other}, and the picture's {size}. Draw the "
                    "mask on a copy of the picture."
                )
        if not {"height", "width"} <= given.keys():
            given["height"], given["width"] = self._size(size, given)
        return given

    def _size(self, size: tuple[int, int], given: dict[str, Any]) -> list[Any]:
        """Keep the picture's proportions, and its size unless that is more than the model draws."""
        (height, width), settings = size, settings_of(self)
        most = STEP**2 * settings.most_tokens if settings.most_tokens else settings.side**2
        scale = min(1, (most / (height * width)) ** 0.5)
        for name, side in (("height", height), ("width", width)):
            scale = finite_number(name, given[name]) / side if name in given else scale
        fitted = [max(int(side * scale + 0.5) // STEP * STEP, STEP) for side in size]
        if "height" not in given and "width" not in given and fitted != [*size]:
            warnings.warn(
                f"The picture is resized to height={fitted[0]}, width={fitted[1]}. Pass height and "
                "width for another size.",
                stacklevel=4,
            )
        return [given.get("height", fitted[0]), given.get("width", fitted[1])]


def _checked(name: str, given: Any, convert: Any) -> tuple[Any, tuple[int, int]]:
    """Return pictures as diffusers wants them, and their height and width."""
    items = list(given) if isinstance(given, list | tuple) else [given]
    if items and all(isinstance(one, Image.Image) for one in items):
        items = [convert(one) for one in items]
        return items if len(items) > 1 else items[0], items[0].size[::-1]
    if not items or not all(isinstance(one, torch.Tensor | np.ndarray) for one in items):
        raise ValueError(
            f"{name} must be a PIL image, an array or a tensor, not {type(given).__name__}. Open a "
            "file with PIL.Image.open."
        )
    first = items[0]
    is_latent = name == "image" and torch.is_tensor(first) and first.shape[-3:-2] != (3,)
    if is_latent:  # diffusers takes these as latents
        return given, (8 * first.shape[-2], 8 * first.shape[-1])
    if not all(one.max() <= 1 for one in items):
        raise ValueError(f"{name} must hold numbers up to 1. Divide its levels by 255.")
    has_channels_last = isinstance(first, np.ndarray) and first.shape[-1] in (1, 3)
    height, width = first.shape[-3:-1] if has_channels_last else first.shape[-2:]
    return given, (height, width)


# They keep their parents' names, as FluxPipeline does.
class FluxImg2ImgPipeline(_Editing, diffusers.FluxImg2ImgPipeline):
    pass


class FluxInpaintPipeline(_Editing, diffusers.FluxInpaintPipeline):
    pass


def img2img(pipe: diffusers.FluxPipeline) -> FluxImg2ImgPipeline:
    """Return diffusers' image-to-image pipeline, with the models, LoRAs and defaults of `pipe`."""
    return _converted(pipe, FluxImg2ImgPipeline)


def inpaint(pipe: diffusers.FluxPipeline) -> FluxInpaintPipeline:
    """Return diffusers' inpainting pipeline, with the models, LoRAs and defaults of `pipe`."""
    return _converted(pipe, FluxInpaintPipeline)


def _converted(pipe: Any, kind: Any) -> Any:
    """Not by `from_pipe`, which would cast the shared models to float32."""
    if not isinstance(pipe, Checked):
        check_pipeline(pipe)
    edit = kind(**pipe.components | {"scheduler": copy.deepcopy(pipe.scheduler)})
    edit.token_range = getattr(pipe, "token_range", None)
    return tidy_progress(edit)
