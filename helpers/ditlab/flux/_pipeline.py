"""diffusers' Flux pipelines, for drawing and for editing, with each model's defaults and checks."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from itertools import cycle, islice
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers.image_processor import VaeImageProcessor
from PIL import Image, ImageOps
from torch.nn.functional import interpolate, max_pool2d
from transformers import PreTrainedTokenizerBase

from ditlab.common._checks import finite_number, whole_number
from ditlab.common._files import PathLike
from ditlab.common._images import read_masks, read_pictures
from ditlab.common._output import TextBar, muted, wants_progress
from ditlab.flux import _inputs
from ditlab.flux._inputs import STEP, check_finite, prompt_list
from ditlab.flux._lora import Weights, clip_part, read_lora
from ditlab.specs import FLUX_DEV, FLUX_SCHNELL, Settings

type Size = tuple[int, int]  # height and width

# In the transformer's config, where diffusers saves and loads it without a warning.
SETTINGS_KEY = "_ditlab_settings"
# Our name: diffusers' name.
_ARGUMENTS = {"height": "height", "width": "width", "steps": "num_inference_steps"}
_ARGUMENTS |= {"guidance": "guidance_scale", "text_tokens": "max_sequence_length"}
_PROMPTS = ("prompt", "prompt_2", "negative_prompt", "negative_prompt_2")


def check_pipeline(pipe: object, *, may_edit: bool = False) -> None:
    if not isinstance(pipe, diffusers.FluxPipeline) and not (may_edit and isinstance(pipe, _Edit)):
        raise ValueError(f"Pass a pipeline from ditlab.load_flux, not a {type(pipe).__name__}.")


def settings_of(pipe: diffusers.FluxPipeline) -> Settings:
    """Return a pipeline's defaults: its own if it has any, or else FLUX.1-dev's or -schnell's."""
    check_pipeline(pipe, may_edit=True)
    config = pipe.transformer.config
    if SETTINGS_KEY in config:
        settings = Settings(**config[SETTINGS_KEY])
        has_lora = getattr(pipe.transformer, "peft_config", None)
        return replace(settings, words=None) if has_lora else settings  # it may know any word
    return FLUX_DEV if config.guidance_embeds else FLUX_SCHNELL


def set_settings(transformer: diffusers.FluxTransformer2DModel, settings: Settings) -> None:
    """Give a transformer its own defaults, which `save_pretrained` keeps."""
    transformer.register_to_config(**{SETTINGS_KEY: asdict(settings)})


def _given(method: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(method).bind(*args, **kwargs).arguments
    return {name: value for name, value in bound.items() if value is not None}


class _FiniteImageProcessor(VaeImageProcessor):
    def postprocess(self, image: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        check_finite(image.isfinite().all())  # as a PIL image, NaN would pass for black
        return super().postprocess(image, *args, **kwargs)


class _FluxMixin(diffusers.DiffusionPipeline):
    """Comes before one of diffusers' Flux pipelines, in the bases of ours."""

    token_range: tuple[int, int] | None = None  # set on a compiled copy

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Take the arguments of diffusers' pipeline. Those left out suit the loaded model."""
        output = super().__call__(**self._complete(_given(super().__call__, *args, **kwargs)))
        if torch.is_tensor(output[0]):  # latents do not go through the image processor
            check_finite(output[0].isfinite().all())
        return output

    def _complete(self, given: dict[str, Any]) -> dict[str, Any]:
        asked = {ours: given.get(theirs) for ours, theirs in _ARGUMENTS.items()}
        call = _inputs.resolve(settings_of(self), self.token_range, **asked)
        prompts = {"prompt": prompt_list(given["prompt"])} if "prompt" in given else {}
        return given | prompts | {name: getattr(call, ours) for ours, name in _ARGUMENTS.items()}

    def progress_bar(self, iterable: Iterable[Any] | None = None, total: int | None = None) -> Any:
        return TextBar(iterable, total=total, **getattr(self, "_progress_bar_config", {}))

    def encode_prompt(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        """Return T5's states, CLIP's pooled vector and the text ids, as diffusers' does."""
        settings = settings_of(self)
        call: dict[str, Any] = {"prompt": None, "max_sequence_length": settings.text_tokens}
        call |= _given(super().encode_prompt, *args, **kwargs)
        if call["prompt"] is not None:
            prompts, length = (call["prompt"], call.get("prompt_2")), call["max_sequence_length"]
            notice_prompts(settings, (self.tokenizer, self.tokenizer_2), *prompts, length)
        # diffusers 0.43's own notice quotes the wrong part of the prompt.
        with muted(super().encode_prompt.__module__):
            return super().encode_prompt(**call)

    def lora_state_dict(
        self,
        pretrained_model_name_or_path_or_dict: PathLike | Weights,
        return_alphas: bool = False,
        return_lora_metadata: bool = False,
        **options: Any,
    ) -> Any:
        """As diffusers' does for `load_lora_weights`, but name whatever does not fit this model."""
        weights, config = read_lora(self, pretrained_model_name_or_path_or_dict, options)
        return self._prepare_outputs(weights, config, None, return_alphas, return_lora_metadata)

    @classmethod
    def load_lora_into_text_encoder(
        cls, state_dict: Weights, network_alphas: Any, text_encoder: Any, *args: Any, **kwargs: Any
    ) -> None:
        if clip := clip_part(state_dict, text_encoder):  # or diffusers would remark on its lack
            super().load_lora_into_text_encoder(clip, network_alphas, text_encoder, *args, **kwargs)

    def fuse_lora(self, *args: Any, **kwargs: Any) -> None:
        refuse_gguf(self, "fuse_lora", "Leave the LoRA unfused: it draws the same.")
        self._unshare_adapted_weights()
        super().fuse_lora(*args, **kwargs)
        if SETTINGS_KEY in self.transformer.config:  # what the LoRA taught outlasts its unloading
            set_settings(self.transformer, settings_of(self))

    def unfuse_lora(self, *args: Any, **kwargs: Any) -> None:
        self._unshare_adapted_weights()
        super().unfuse_lora(*args, **kwargs)

    def _unshare_adapted_weights(self) -> None:
        """peft fuses in place, and `compile_for_sizes` may have given them to another pipeline."""
        for layer in lora_layers(self):
            if type(old := layer.base_layer.weight) is torch.nn.Parameter:
                layer.base_layer.weight = torch.nn.Parameter(old.data.clone(), old.requires_grad)


# It keeps its parent's name, which save_pretrained writes down, so plain diffusers can load it.
class FluxPipeline(_FluxMixin, diffusers.FluxPipeline):
    pass


def finished[Pipeline: _FluxMixin](pipe: Pipeline) -> Pipeline:
    """Give a new pipeline our progress bar, and the check for NaN."""
    pipe.set_progress_bar_config(desc="Sampling", leave=False, disable=not wants_progress())
    pipe.image_processor = _FiniteImageProcessor.from_config(pipe.image_processor.config)
    return pipe


def sharing_weights(pipe: diffusers.FluxPipeline) -> FluxPipeline:
    """Return a pipeline with the same matrices, in the same memory, but with LoRAs of its own."""
    own = {name: getattr(pipe, name) for name in ("transformer", "text_encoder")}
    named = (item for model in filter(None, own.values()) for item in model.named_parameters())
    shared = {
        id(weight): weight for name, weight in named if weight.ndim > 1 and "lora_" not in name
    }
    own = copy.deepcopy(own | {"scheduler": pipe.scheduler}, shared)
    return finished(FluxPipeline(**pipe.components | own))


def lora_layers(pipe: diffusers.FluxPipeline) -> list[Any]:
    models = filter(None, (pipe.transformer, pipe.text_encoder))
    return [layer for model in models for layer in model.modules() if hasattr(layer, "base_layer")]


def refuse_gguf(pipe: diffusers.FluxPipeline, action: str, advice: str) -> None:
    if any(hasattr(weight, "quant_shape") for weight in pipe.transformer.parameters()):
        raise ValueError(f"{action} needs plain weights, and these are from a GGUF file. {advice}")


def notice_prompts(
    settings: Settings,
    tokenizers: tuple[PreTrainedTokenizerBase, PreTrainedTokenizerBase],
    prompt: str | list[str],
    prompt_2: str | list[str] | None,
    length: int,
) -> None:
    """Warn of words that the model never learned, and of prompts that an encoder cuts short."""
    (clip, t5), for_clip, for_t5 = tokenizers, prompt_list(prompt), prompt_list(prompt_2 or prompt)
    _inputs.notice_words(settings, " ".join(for_clip + for_t5))
    for encoder, tokenizer, texts, limit in (
        ("T5", t5, for_t5, length),
        ("CLIP", clip, for_clip, clip.model_max_length),
    ):
        longest = max(map(len, tokenizer(texts, verbose=False).input_ids))
        _inputs.notice_length(encoder, longest, limit)
    if (settings.words or settings.sides) and length != settings.text_tokens:
        warnings.warn(
            f"This model learned with max_sequence_length={settings.text_tokens}, not {length}.",
            stacklevel=3,
        )


# Editing


def img2img(pipe: diffusers.FluxPipeline) -> "FluxImg2ImgPipeline":
    """Return diffusers' image-to-image pipeline, with the models, LoRAs and defaults of `pipe`."""
    return _converted(pipe, FluxImg2ImgPipeline)


def inpaint(pipe: diffusers.FluxPipeline) -> "FluxInpaintPipeline":
    """Return diffusers' inpainting pipeline, with the models, LoRAs and defaults of `pipe`."""
    edit = _converted(pipe, FluxInpaintPipeline)
    edit.mask_processor = _MaskProcessor.from_config(edit.mask_processor.config)
    return edit


def _converted[Pipeline: _Edit](pipe: diffusers.FluxPipeline, kind: type[Pipeline]) -> Pipeline:
    """Not by `from_pipe`, which would cast the shared models to float32."""
    check_pipeline(pipe, may_edit=True)
    edit = kind(**pipe.components | {"scheduler": copy.deepcopy(pipe.scheduler)})
    edit.token_range = getattr(pipe, "token_range", None)
    return finished(edit)


class _Edit(_FluxMixin):
    def _complete(self, given: dict[str, Any]) -> dict[str, Any]:
        _notice_unused(given)
        if pictures := _latents(given.get("image"), self.vae.config.latent_channels):
            sizes = [(8 * latent.shape[1], 8 * latent.shape[2]) for latent in pictures]
            given = {"height": sizes[0][0], "width": sizes[0][1]} | given
            if {*sizes} != {(given["height"], given["width"])}:
                raise ValueError(
                    "Latents cannot be resized. Pass one size, and no height or width."
                )
        else:
            pictures = _pictures(given.get("image"))
            sizes = [picture.size[::-1] for picture in pictures]
        given = _paired(self._with_masks(given | {"image": pictures}, sizes))
        given = super()._complete(given | self._size(given, sizes))
        return given | _sigmas_below_1(given)

    def _with_masks(self, given: dict[str, Any], sizes: list[Size]) -> dict[str, Any]:
        return given

    def _size(self, given: dict[str, Any], sizes: list[Size]) -> dict[str, Any]:
        """Keep the largest picture's proportions, and its size unless the model draws smaller."""
        (height, width), settings = max(sizes, key=math.prod), settings_of(self)
        most = STEP**2 * settings.most_tokens if settings.most_tokens else settings.side**2
        scale, sides = min(1, (most / (height * width)) ** 0.5), {"height": height, "width": width}
        asked = {name: whole_number(name, given[name], 1) for name in sides if name in given}
        scale = next((asked[name] / sides[name] for name in asked), scale)
        fitted = {name: max(round(scale * side) // STEP, 1) * STEP for name, side in sides.items()}
        height, width = (fitted | asked).values()
        # Rounding to whole tokens changes the proportions a little in any case.
        is_stretched = any(abs(h * width - w * height) >= STEP * max(h, w) for h, w in sizes)
        is_resized = not asked and {*sizes} != {(height, width)}
        if (is_stretched or is_resized) and "padding_mask_crop" not in given:
            warnings.warn(
                f"A picture is resized to height={height}, width={width}"
                f"{', which changes its proportions' if is_stretched else ''}. Pass height and "
                "width for another size, and edit pictures of different shapes one at a time.",
                stacklevel=4,
            )
        return {"height": height, "width": width}


# They keep their parents' names, as FluxPipeline does.
class FluxImg2ImgPipeline(_Edit, diffusers.FluxImg2ImgPipeline):
    pass


class FluxInpaintPipeline(_Edit, diffusers.FluxInpaintPipeline):
    def _with_masks(self, given: dict[str, Any], sizes: list[Size]) -> dict[str, Any]:
        levels = read_masks(given.get("mask_image", []))
        masks = [Image.fromarray(np.uint8(255 * mask + 0.5)) for mask in levels]
        count = max(len(masks), len(sizes))
        for mask, size in islice(zip(cycle(masks), cycle(sizes)), count):
            if abs(mask.height * size[1] / (mask.width * size[0]) - 1) > 0.01:
                raise ValueError(
                    f"The mask's height and width are {mask.size[::-1]}, and the picture's {size}. "
                    "Draw the mask on a copy of the picture."
                )
        if "padding_mask_crop" in given:
            whole_number("padding_mask_crop", given["padding_mask_crop"], 0)
            if count > 1 or levels[0].max() < 0.5:
                raise ValueError(
                    "padding_mask_crop takes one picture, and one mask with white in it."
                )
            if masks[0].size[::-1] != sizes[0]:  # diffusers cuts the same box out of both
                masks = [self.mask_processor.resize(masks[0], *sizes[0])]
        if torch.is_tensor(given["image"][0]):  # diffusers would multiply the latents by the mask
            given["masked_image_latents"] = torch.zeros(1, 3, *sizes[0])
        return given | {"mask_image": masks}


class _MaskProcessor(VaeImageProcessor):
    """Repaints each latent cell that has a white pixel. diffusers' looks at one pixel of the 64."""

    def resize(
        self, mask: Image.Image, height: int, width: int, resize_mode: str = "default"
    ) -> Any:
        fit: Any = ImageOps.contain if resize_mode == "fill" else Image.Image.resize
        white = Image.fromarray(np.float32(np.asarray(mask) >= 128))
        touched = np.asarray(fit(white, (width, height), Image.Resampling.BOX)) > 0
        return super().resize(Image.fromarray(touched).convert("L"), height, width, resize_mode)

    def binarize(self, masks: torch.Tensor) -> torch.Tensor:
        return interpolate(max_pool2d(super().binarize(masks), 8), scale_factor=8)


def _notice_unused(given: dict[str, Any]) -> None:
    has_negative = bool({"negative_prompt", "negative_prompt_embeds"} & {*given})
    has_scale = given.get("true_cfg_scale", 1) > 1
    for is_unused, notice in (
        (
            has_negative != has_scale,
            "A negative prompt and true_cfg_scale above 1 need each other.",
        ),
        ("masked_image_latents" in given, "diffusers makes no use of masked_image_latents."),
        ("latents" in given and "mask_image" not in given, "latents take the place of image."),
    ):
        if is_unused:
            warnings.warn(notice, stacklevel=4)


def _latents(image: Any, channels: int) -> list[Any]:
    """Return the latents that diffusers also takes as `image`, or none if these are pixels."""
    items = image if isinstance(image, list | tuple) else [image]
    if not all(torch.is_tensor(item) and item.shape[-3:-2] == (channels,) for item in items):
        return []
    may_be_rgba = all(min(item.shape[-3:]) <= 4 and item.min() >= 0 for item in items)
    return [] if may_be_rgba else [x for item in items for x in item.reshape(-1, *item.shape[-3:])]


def _pictures(image: Any) -> list[Image.Image]:
    """As `read_pictures`, but diffusers also takes levels from -1 to 1."""
    items = image if isinstance(image, list | tuple) else [image]
    is_signed = any(hasattr(item, "shape") and -1 <= float(item.min()) < -0.01 for item in items)
    return read_pictures([(item + 1) / 2 for item in items] if is_signed else image)


def _paired(given: dict[str, Any]) -> dict[str, Any]:
    """Give each prompt its own picture and mask. diffusers repeats prompts aabb, but those abab."""
    each = whole_number("num_images_per_prompt", given.get("num_images_per_prompt", 1), 1)
    texts = {name: prompt_list(given[name]) for name in _PROMPTS if name in given}
    images = {name: given[name] for name in ("image", "mask_image") if name in given}
    count = max([len(given.get("prompt_embeds", ())), *map(len, texts.values())])
    if count == 1 and each % (most := max(map(len, images.values()))) and "prompt" in given:
        count = most  # one prompt for all the pictures
    for name, items in (texts | images).items():
        if len(items) == count > 1:
            given[name] = [item for item in items for _ in range(each if name in images else 1)]
        elif len(items) == 1:
            given[name] = items[0] if name in images else items * count
        elif name in texts or count * each % len(items):
            raise ValueError(f"{name} has {len(items)} entries. Pass 1, or {count}: one a prompt.")
        elif count > 1 and len(items) != count * each:
            warnings.warn(f"The results take the entries of {name} in turn.", stacklevel=4)
    return given


def _sigmas_below_1(given: dict[str, Any]) -> dict[str, Any]:
    """Shorten the first step, where diffusers would round a strength up to pure noise."""
    if not (strength := finite_number("strength", given.get("strength", 0.6), 0, 1)):
        raise ValueError("strength must be above 0, which would leave the picture as it is.")
    steps = given["num_inference_steps"]
    first, *later = given.get("sigmas", np.linspace(1, 1 / steps, steps))
    steps = 1 + len(later)
    if not 0 < (skipped := steps - steps * strength) < 1:
        return {}
    return {"sigmas": [first + skipped * ([*later, 0][0] - first), *later]}
