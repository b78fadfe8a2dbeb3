"""Build diffusers' DiT so that it computes what the official model computes."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import DiTTransformer2DModel
from diffusers.models.attention import FeedForward

from ditlab.dit._keys import Weights, embedders_are_equal, to_official, unwrapped
from ditlab.specs import DiTSizes

# diffusers saves config entries that start with "_", and loads them without a warning.
CLASS_NAMES_KEY = "_ditlab_class_names"
_NORM_EPS = 1e-6  # diffusers 0.43 defaults to 1e-5


def empty_dit(sizes: DiTSizes, class_names: Sequence[str] | None) -> DiTTransformer2DModel:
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
            norm_eps=_NORM_EPS,
        )
        for block in model.transformer_blocks if sizes.mlp_width != 4 * sizes.width else ():
            block.ff = FeedForward(
                sizes.width, inner_dim=sizes.mlp_width, activation_fn="gelu-approximate"
            )
    _use_official_settings(model)
    if class_names is not None:
        model.register_to_config(**{CLASS_NAMES_KEY: list(class_names)})
    return model


def _use_official_settings(model: DiTTransformer2DModel) -> None:
    model.register_to_config(norm_eps=_NORM_EPS)
    for block in model.transformer_blocks:
        block.norm3.eps = _NORM_EPS
        # diffusers 0.43 spaces the timestep frequencies differently, and has no setting for it.
        block.norm1.emb.time_proj.downscale_freq_shift = 0
        # Each block would drop labels by itself, so no sample would ever be unconditional.
        block.norm1.emb.class_embedder.dropout_prob = 0.0


def tie_embedders(model: DiTTransformer2DModel) -> None:
    for block in model.transformer_blocks[1:]:
        block.norm1.emb = model.transformer_blocks[0].norm1.emb
    model.register_state_dict_post_hook(_copy_tied_embedders)


def make_savable(model: DiTTransformer2DModel) -> None:
    """Make a DiT what `load_dit` will make of its checkpoint, or raise ValueError."""
    official_state_dict(model)
    embedders = [block.norm1.emb for block in model.transformer_blocks]
    if len({tuple(p.requires_grad for p in one.parameters()) for one in embedders}) > 1:
        raise ValueError(
            "A checkpoint holds one time and label embedder, and this DiT's are frozen in some "
            "blocks only. Freeze them in all or in none, or leave checkpoint out."
        )
    if len(set(embedders)) > 1:
        tie_embedders(model)
    if embedders[0].time_proj.downscale_freq_shift or model.config.norm_eps != _NORM_EPS:
        warnings.warn(
            "This DiT has stock diffusers' settings, and a checkpoint has the official ones. The "
            "trained copy gets those, and one embedder for all blocks, as from load_dit.",
            stacklevel=4,
        )
        _use_official_settings(model)


def fill(
    model: DiTTransformer2DModel, weights: Weights, device: torch.device, dtype: torch.dtype
) -> DiTTransformer2DModel:
    """Give an empty DiT copies of diffusers-layout weights, and tie its embedders if equal."""
    if embedders_are_equal(weights):
        tie_embedders(model)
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
    if (activation := model.config.activation_fn) != "gelu-approximate":
        raise ValueError(f"The official DiT has tanh GELU, not {activation}. Use save_pretrained.")
    named = model.named_parameters(remove_duplicate=False)
    weights = to_official({unwrapped(name): parameter for name, parameter in named})
    return {"pos_embed": model.pos_embed.pos_embed.to("cpu", model.dtype, copy=True), **weights}
