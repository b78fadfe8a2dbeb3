"""The DiT in ttnn."""

from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput

from ditlab.dit._model import embedders_are_equal
from ditlab.tenstorrent.port._layers import (
    ADALN_ZERO,
    FeedForward,
    Layer,
    Linear,
    Model,
    Modulation,
    SelfAttention,
    Target,
    host_copy,
    refuse,
    weight_and_bias,
)

_LAST_NORM_EPS = 1e-6


class DiTBlock(Layer):
    """Takes tokens (n, tokens, width), and SiLU of the conditioning vector (n, 1, width)."""

    def __init__(self, target: Target, source: Any) -> None:
        super().__init__(target)
        if source.norm_type != "ada_norm_zero" or source.attn2 or source.norm3.elementwise_affine:
            refuse("this BasicTransformerBlock", "It knows the DiT's: adaLN-Zero, and no more.")
        self.eps = source.norm1.norm.eps, source.norm3.eps
        self.modulation = Modulation(target, source.norm1.linear, ADALN_ZERO)
        self.attention = SelfAttention(target, source.attn1)
        self.mlp = FeedForward(target, source.ff)

    def __call__(self, x: Any, condition: Any) -> Any:
        m = self.modulation(condition)
        attended = self.attention(self.modulate(x, m["shift"], m["scale"], self.eps[0]))
        x = self.add_product(x, attended, m["gate"])
        mixed = self.mlp(self.modulate(x, m["shift_mlp"], m["scale_mlp"], self.eps[1]))
        return self.add_product(x, mixed, m["gate_mlp"])


class DiT(Model):
    def __init__(self, target: Target, source: Any) -> None:
        super().__init__(target, source)
        blocks = source.transformer_blocks
        weight, bias = weight_and_bias(source.pos_embed.proj)
        # Stock diffusers fine-tunes a separate embedder in each block; load_dit ties equal ones.
        is_shared = embedders_are_equal(dict(source.named_parameters(remove_duplicate=False)))
        embedders = [block.norm1.emb for block in (blocks[:1] if is_shared else blocks)]
        self.embedders = [host_copy(one) for one in embedders]
        self.to_tokens = Linear(target, weight.flatten(1), bias)
        self.positions = self.session.put(source.pos_embed.pos_embed)
        self.transformer_blocks = [DiTBlock(target, one) for one in blocks]
        self.modulation = Modulation(target, source.proj_out_1, ("shift", "scale"))
        self.to_patches = Linear(target, *weight_and_bias(source.proj_out_2))

    @torch.no_grad()
    def __call__(
        self,
        hidden_states: torch.Tensor,
        timestep: torch.Tensor,
        class_labels: torch.Tensor,
        return_dict: bool = True,
    ) -> Any:
        tt, put, config = self.tt, self.session.put, self.config
        count, side, patch = len(hidden_states), config.sample_size, config.patch_size
        if hidden_states.shape[1:] != (config.in_channels, side, side):
            raise ValueError(
                f"This DiT takes latents of shape (n, {config.in_channels}, {side}, {side}), "
                f"not {tuple(hidden_states.shape)}."
            )
        t, y = timestep.cpu().expand(count), class_labels.cpu()
        embedded = [embed(t, y, hidden_dtype=torch.float32) for embed in self.embedders]
        conditions = [tt.silu(put(one[:, None])) for one in embedded]
        # (n, channels, side, side) -> (n, tokens, channels * patch * patch)
        patches = torch.nn.functional.unfold(hidden_states, patch, stride=patch).mT

        x = tt.add(self.to_tokens(put(patches)), self.positions)
        for number, block in enumerate(self.transformer_blocks):
            x = block(x, conditions[number % len(conditions)])
        m = self.modulation(conditions[0])
        x = self.to_patches(self.modulate(x, m["shift"], m["scale"], _LAST_NORM_EPS))

        # (n, tokens, patch * patch * channels) -> (n, rows, columns, y, x, channels)
        patches = self.session.get(x).reshape(count, side // patch, side // patch, patch, patch, -1)
        output = torch.einsum("nrcyxk->nkrycx", patches).reshape(count, -1, side, side)
        return Transformer2DModelOutput(output) if return_dict else (output,)
