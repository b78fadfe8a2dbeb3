"""Compile a Flux transformer once, for a whole range of picture sizes."""

import copy
from typing import Any

import diffusers
import torch

from ditlab._checks import whole_number
from ditlab._compiler import check_compiler, cpu_options
from ditlab.flux._onednn import with_onednn
from ditlab.flux._pipeline import FluxPipeline, check_pipeline, tidy_progress


def compile_for_sizes(
    pipe: diffusers.FluxPipeline, tokens: tuple[int, int], *, tune: bool = True, **options: Any
) -> FluxPipeline:
    """Return a pipeline whose transformer compiles on its first call, and then for no other size.

    It shares its weights with `pipe`, which stays as it is. Another batch size compiles again.

    Args:
        tokens: the fewest and the most image tokens; a picture has height * width / 256.
        tune: on an x86 CPU in float32, multiply through oneDNN; on any, use a faster tanh.
        options: go to `torch.compile`. On CUDA the default mode is "reduce-overhead".
    """
    check_pipeline(pipe)
    if not isinstance(tokens, tuple | list) or len(tokens) != 2:
        raise ValueError(f"tokens must be (fewest, most), not {tokens!r}.")
    low = whole_number("The fewest tokens", tokens[0], 2)
    high = whole_number("The most tokens", tokens[1], low + 1)
    if hasattr(pipe.transformer, "_hf_hook"):
        raise ValueError(
            "This pipeline is offloaded to RAM, so its transformer cannot be compiled whole. "
            "Use a GPU that holds it (40 GB for FLUX.1), or the mini."
        )
    if options.get("backend", "inductor") == "inductor":
        check_compiler()
        if pipe.transformer.device.type == "cuda" and "options" not in options:
            options.setdefault("mode", "reduce-overhead")
        elif tune and "mode" not in options:
            options.setdefault("options", cpu_options())
    model = with_onednn(pipe.transformer) if tune else pipe.transformer
    compiled = torch.compile(model, **{"fullgraph": True, **options})

    def forward(hidden_states: torch.Tensor, *, img_ids: torch.Tensor, **inputs: Any) -> Any:
        torch._dynamo.mark_dynamic(hidden_states, 1, min=low, max=high)
        torch._dynamo.mark_dynamic(img_ids, 0, min=low, max=high)
        wants_dict = inputs.pop("return_dict", True)
        inputs = {name: value for name, value in inputs.items() if not _is_unset(value)}
        torch.compiler.cudagraph_mark_step_begin()
        (output,) = compiled(
            hidden_states=hidden_states, img_ids=img_ids, **inputs, return_dict=False
        )
        output = output.clone()  # a CUDA graph writes its next result over this one
        return (
            diffusers.models.modeling_outputs.Transformer2DModelOutput(output)
            if wants_dict
            else (output,)
        )

    transformer = copy.copy(pipe.transformer)
    transformer.forward = forward
    fresh = {"transformer": transformer, "scheduler": copy.deepcopy(pipe.scheduler)}
    fast = FluxPipeline(**pipe.components | fresh)
    fast.token_range = low, high
    return tidy_progress(fast)


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, dict) and not value)
