"""diffusers' FluxPipeline, with each model's own defaults and with checks on what it is asked."""

import inspect
import logging
import warnings
from typing import Any

import diffusers

from ditlab._checks import finite_number, whole_number
from ditlab._progress import wants_progress
from ditlab._requests import (
    Settings,
    check_size,
    notice_length,
    notice_size,
    notice_words,
    prompt_list,
)

# In the transformer's config, where diffusers saves and loads it without a warning.
SETTINGS_KEY = "_ditlab_settings"
_DEV = Settings(side=1024, steps=28, guidance=3.5, text_tokens=512)
_SCHNELL = Settings(side=1024, steps=4, guidance=0.0, text_tokens=256)


def check_pipeline(pipe: Any) -> None:
    if not isinstance(pipe, diffusers.FluxPipeline):
        raise ValueError(f"Pass a pipeline from ditlab.load_flux, not a {type(pipe).__name__}.")


def settings_of(pipe: diffusers.FluxPipeline) -> Settings:
    """Return a pipeline's defaults: its own if it has any, or else FLUX.1-dev's or -schnell's."""
    check_pipeline(pipe)
    config = pipe.transformer.config
    if SETTINGS_KEY in config:
        return Settings(**config[SETTINGS_KEY])
    return _DEV if config.guidance_embeds else _SCHNELL


def _given(method: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(method).bind(*args, **kwargs).arguments
    return {name: value for name, value in bound.items() if value is not None}


def _is_not_about_truncation(record: logging.LogRecord) -> bool:
    return "was truncated" not in record.getMessage()


# It keeps its parent's name, which save_pretrained writes down, so plain diffusers can load it.
class FluxPipeline(diffusers.FluxPipeline):
    token_range: tuple[int, int] | None = None  # set on a compiled copy

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Take the arguments of diffusers' FluxPipeline. Those left out suit the loaded model."""
        settings = settings_of(self)
        call: dict[str, Any] = {
            "height": settings.side,
            "width": settings.side,
            "num_inference_steps": settings.steps,
            "guidance_scale": settings.guidance,
            "max_sequence_length": settings.text_tokens,
        } | _given(super().__call__, args, kwargs)
        call["height"], call["width"] = check_size(call["height"], call["width"], self.token_range)
        call["num_inference_steps"] = whole_number("steps", call["num_inference_steps"], 1)
        call["guidance_scale"] = finite_number("guidance_scale", call["guidance_scale"])
        if "prompt" in call:
            call["prompt"] = prompt_list(call["prompt"])
        notice_size(settings, call["height"], call["width"])
        with warnings.catch_warnings():
            # This is how NumPy reports NaN pixels, which would become a black picture.
            warnings.filterwarnings("error", "invalid value encountered in cast", RuntimeWarning)
            try:
                return super().__call__(**call)
            except RuntimeWarning as error:
                raise ValueError(
                    f"The picture turned to NaN in {self.transformer.dtype}. Load the pipeline "
                    "with dtype=torch.bfloat16 or torch.float32, or lower guidance_scale."
                ) from error

    def encode_prompt(self, *args: Any, **kwargs: Any) -> Any:
        """Return T5's states, CLIP's pooled vector and the text ids, as diffusers' does."""
        settings = settings_of(self)
        call: dict[str, Any] = {"prompt": None, "max_sequence_length": settings.text_tokens}
        call |= _given(super().encode_prompt, args, kwargs)
        if call["prompt"] is not None:
            prompts, length = (call["prompt"], call.get("prompt_2")), call["max_sequence_length"]
            notice_prompts(settings, (self.tokenizer, self.tokenizer_2), *prompts, length)
        # diffusers 0.43's own notice quotes the wrong part of the prompt.
        logger = logging.getLogger(diffusers.FluxPipeline.__module__)
        logger.addFilter(_is_not_about_truncation)
        try:
            return super().encode_prompt(**call)
        finally:
            logger.removeFilter(_is_not_about_truncation)


def notice_prompts(
    settings: Settings, tokenizers: tuple[Any, Any], prompt: Any, prompt_2: Any, length: int
) -> None:
    """Warn of words that the model never learned, and of prompts that an encoder cuts short."""
    (clip, t5), for_clip, for_t5 = tokenizers, prompt_list(prompt), prompt_list(prompt_2 or prompt)
    notice_words(settings, " ".join(for_clip + for_t5))
    for encoder, tokenizer, texts, limit in (
        ("T5", t5, for_t5, length),
        ("CLIP", clip, for_clip, clip.model_max_length),
    ):
        notice_length(encoder, max(map(len, tokenizer(texts, verbose=False).input_ids)), limit)
    if settings.words and length != settings.text_tokens:
        warnings.warn(
            f"This model learned with max_sequence_length={settings.text_tokens}, not {length}.",
            stacklevel=3,
        )


def tidy_progress(pipe: FluxPipeline) -> FluxPipeline:
    pipe.set_progress_bar_config(desc="Sampling", leave=False, disable=not wants_progress())
    return pipe
