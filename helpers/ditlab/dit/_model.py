"""Build diffusers' DiT so that it computes what the official model computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import DiTTransformer2DModel
from diffusers.models.attention import FeedForward

from ditlab._layout import Weights, embedders_are_equal, to_official

# diffusers saves config entries that start with "_", and loads them without a warning.
CLASS_NAMES_KEY = "_ditlab_class_names"


@dataclass(frozen=True)
class Sizes:
    width: int
    depth: int
    num_heads: int
    mlp_width: int
    latent_size: int
    patch_size: int
    in_channels: int
    out_channels: int
    num_classes: int


def empty_dit(sizes: Sizes, class_names: Sequence[str] | None) -> DiTTransformer2DModel:
    """Return a DiT whose parameters are on the meta device. It draws no random numbers."""
    if sizes.num_heads < 1 or sizes.width % sizes.num_heads:
        fitting = [n for n in range(1, 33) if sizes.width % n == 0]
        raise ValueError(
            f"num_heads={sizes.num_heads} does not divide the width, {sizes.width}. "
            f"Pass the model's own head count, such as one of {fitting}."
        )
    with init_empty_weights(include_buffers=False):
        model = DiTTransformer2DModel(
            num_attention_heads=sizes.num_heads,
            attention_head_dim=sizes.width // sizes.num_heads,
            in_channels=sizes.in_channels,
            out_channels=sizes.out_channels,
            num_layers=sizes.depth,
            sample_size=sizes.latent_size,
            patch_size=sizes.patch_size,
            num_embeds_ada_norm=sizes.num_classes,
            norm_eps=1e-6,  # diffusers 0.43 defaults to 1e-5
        )
        for block in model.transformer_blocks:
            # diffusers 0.43 spaces the timestep frequencies differently, and has no setting for it.
            block.norm1.emb.time_proj.downscale_freq_shift = 0
            # Each block would drop labels by itself, so no sample would ever be unconditional.
            block.norm1.emb.class_embedder.dropout_prob = 0.0
            if sizes.mlp_width != 4 * sizes.width:
                block.ff = FeedForward(
                    sizes.width, inner_dim=sizes.mlp_width, activation_fn="gelu-approximate"
                )
    if class_names is not None:
        model.register_to_config(**{CLASS_NAMES_KEY: list(class_names)})
    return model


def fill(
    model: DiTTransformer2DModel, weights: Weights, device: torch.device, dtype: torch.dtype
) -> DiTTransformer2DModel:
    """Give an empty DiT copies of diffusers-layout weights, and tie its embedders if equal."""
    if embedders_are_equal(weights):
        for block in model.transformer_blocks[1:]:
            block.norm1.emb = model.transformer_blocks[0].norm1.emb
        model.register_state_dict_post_hook(_copy_tied_embedders)
    # Copies, because the weights may be mapped from a file that is later overwritten.
    copies = {
        name: weights[name].to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        for name, _ in model.named_parameters()
    }
    model.load_state_dict(copies, assign=True, strict=False)  # strict would miss the tied names
    return model.to(device).eval()


def _copy_tied_embedders(_: torch.nn.Module, state: Weights, prefix: str, __: Any) -> None:
    """Let `save_pretrained` work: diffusers 0.43 refuses tensors that share memory."""
    blocks = prefix + "transformer_blocks."
    for key, tensor in state.items():
        if key.startswith(blocks) and ".norm1.emb." in key and not key.startswith(blocks + "0."):
            # With keep_vars=True the caller wants the parameters themselves.
            state[key] = tensor if isinstance(tensor, torch.nn.Parameter) else tensor.clone()


def official_state_dict(model: DiTTransformer2DModel) -> Weights:
    """Return a copy of a DiT's weights, on the CPU, under the official code's keys."""
    weights = to_official(dict(model.named_parameters(remove_duplicate=False)))
    return {"pos_embed": model.pos_embed.pos_embed.to("cpu", model.dtype, copy=True), **weights}
