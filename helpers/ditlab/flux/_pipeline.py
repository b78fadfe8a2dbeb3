"""diffusers' FluxPipeline, with each model's own defaults and with checks on what it is asked."""

import inspect
import logging
import warnings
from dataclasses import asdict, replace
from typing import Any

import diffusers
import torch
from diffusers.pipelines.flux.pipeline_output import FluxPipelineOutput

from ditlab.common._output import TextBar, muted, wants_progress
from ditlab.flux._inputs import check_finite, notice_length, notice_words, prompt_list, resolve
from ditlab.specs import FLUX_DEV, FLUX_SCHNELL, Settings

# In the transformer's config, where diffusers saves and loads it without a warning.
SETTINGS_KEY = "_ditlab_settings"
# Our name: diffusers' name.
_ARGUMENTS = {"height": "height", "width": "width", "steps": "num_inference_steps"}
_ARGUMENTS |= {"guidance": "guidance_scale", "text_tokens": "max_sequence_length"}


def check_pipeline(pipe: Any) -> None:
    if not isinstance(pipe, diffusers.FluxPipeline):
        raise ValueError(f"Pass a pipeline from ditlab.load_flux, not a {type(pipe).__name__}.")


def settings_of(pipe: diffusers.FluxPipeline) -> Settings:
    """Return a pipeline's defaults: its own if it has any, or else FLUX.1-dev's or -schnell's."""
    if not isinstance(pipe, Checked):
        check_pipeline(pipe)
    config = pipe.transformer.config
    if SETTINGS_KEY in config:
        settings = Settings(**config[SETTINGS_KEY])
        has_lora = getattr(pipe.transformer, "peft_config", None)
        return replace(settings, words=None) if has_lora else settings  # it may know any word
    return FLUX_DEV if config.guidance_embeds else FLUX_SCHNELL


def set_settings(transformer: diffusers.FluxTransformer2DModel, settings: Settings) -> None:
    """Give a transformer its own defaults, which `save_pretrained` keeps."""
    transformer.register_to_config(**{SETTINGS_KEY: asdict(settings)})


def _given(method: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(method).bind(*args, **kwargs).arguments
    return {name: value for name, value in bound.items() if value is not None}


def _is_not_about_clip(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("No LoRA keys associated to CLIPTextModel")


class Checked(diffusers.DiffusionPipeline):
    """Comes before one of diffusers' Flux pipelines, in the bases of ours."""

    token_range: tuple[int, int] | None = None  # set on a compiled copy

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Take the arguments of diffusers' pipeline. Those left out suit the loaded model."""
        given = self._prepared(_given(super().__call__, args, kwargs))
        asked = {ours: given.get(theirs) for ours, theirs in _ARGUMENTS.items()}
        call = resolve(settings_of(self), self.token_range, **asked)
        given |= {theirs: getattr(call, ours) for ours, theirs in _ARGUMENTS.items()}
        if "prompt" in given:
            given["prompt"] = prompt_list(given["prompt"])
        # As arrays at first, since NaN pixels would pass for a black picture once they are PIL's.
        wants_pil = given.get("output_type", "pil") == "pil"
        output = super().__call__(**given | ({"output_type": "np"} if wants_pil else {}))
        images = output[0]
        check_finite(bool(torch.as_tensor(images).isfinite().all()))
        images = self.image_processor.numpy_to_pil(images) if wants_pil else images
        return FluxPipelineOutput(images) if given.get("return_dict", True) else (images,)

    def _prepared(self, given: dict[str, Any]) -> dict[str, Any]:
        return given

    def progress_bar(self, iterable: Any = None, total: int | None = None) -> Any:
        return TextBar(iterable, total=total, **getattr(self, "_progress_bar_config", {}))

    def load_lora_weights(self, *args: Any, **kwargs: Any) -> None:
        """As diffusers' does, without its remark that the LoRA has no part for CLIP."""
        logger = logging.getLogger("diffusers.loaders.lora_base")
        logger.addFilter(_is_not_about_clip)
        try:
            super().load_lora_weights(*args, **kwargs)
        finally:
            logger.removeFilter(_is_not_about_clip)

    def fuse_lora(self, *args: Any, **kwargs: Any) -> None:
        self._unshare_adapted_weights()
        super().fuse_lora(*args, **kwargs)
        if SETTINGS_KEY in self.transformer.config:  # what the LoRA taught outlasts its unloading
            set_settings(self.transformer, settings_of(self))

    def unfuse_lora(self, *args: Any, **kwargs: Any) -> None:
        self._unshare_adapted_weights()
        super().unfuse_lora(*args, **kwargs)

    def _unshare_adapted_weights(self) -> None:
        """peft fuses in place, and `compile_for_sizes` may have given them to another pipeline."""
        for model in filter(None, (self.transformer, self.text_encoder)):
            for base in (one.base_layer for one in model.modules() if hasattr(one, "base_layer")):
                if type(weight := base.weight) is torch.nn.Parameter:
                    base.weight = torch.nn.Parameter(weight.detach().clone(), weight.requires_grad)

    def encode_prompt(self, *args: Any, **kwargs: Any) -> Any:
        """Return T5's states, CLIP's pooled vector and the text ids, as diffusers' does."""
        settings = settings_of(self)
        call: dict[str, Any] = {"prompt": None, "max_sequence_length": settings.text_tokens}
        call |= _given(super().encode_prompt, args, kwargs)
        if call["prompt"] is not None:
            prompts, length = (call["prompt"], call.get("prompt_2")), call["max_sequence_length"]
            notice_prompts(settings, (self.tokenizer, self.tokenizer_2), *prompts, length)
        # diffusers 0.43's own notice quotes the wrong part of the prompt.
        with muted(super().encode_prompt.__module__):
            return super().encode_prompt(**call)


# It keeps its parent's name, which save_pretrained writes down, so plain diffusers can load it.
class FluxPipeline(Checked, diffusers.FluxPipeline):
    pass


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
    if (settings.words or settings.sides) and length != settings.text_tokens:
        warnings.warn(
            f"This model learned with max_sequence_length={settings.text_tokens}, not {length}.",
            stacklevel=3,
        )


def tidy_progress[Pipeline: Checked](pipe: Pipeline) -> Pipeline:
    pipe.set_progress_bar_config(desc="Sampling", leave=False, disable=not wants_progress())
    return pipe
