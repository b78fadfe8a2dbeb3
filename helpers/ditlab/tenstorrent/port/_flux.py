"""Flux's transformer in ttnn.

Image tokens come before text tokens here, the reverse of diffusers' order. Attention does not
care, and the two then meet at the edge of a tile, where they are cheap to join and to part.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput

from ditlab.tenstorrent._device import TILE
from ditlab.tenstorrent.port._layers import (
    ADALN_ZERO,
    Attend,
    FeedForward,
    Layer,
    Linear,
    Model,
    Modulation,
    Target,
    ToHeads,
    from_heads,
    host_copy,
    pad_heads,
    refuse,
    weight_and_bias,
)

_NORM_EPS = 1e-6


class NormedHeads(Layer):
    """Queries, keys and values, with an RMS norm on the first two."""

    def __init__(
        self, target: Target, layers: Sequence[Any], norms: Sequence[Any], heads: int
    ) -> None:
        super().__init__(target)
        self.to_heads, self.norms = ToHeads(target, layers, heads), []
        for norm in norms:
            # The padding's zeros lower the mean square by this share, so make up for them.
            weight = pad_heads(norm.weight.detach().float(), 1)
            share = len(norm.weight) / len(weight)
            weight = self.session.put(weight[None] * share**0.5)
            self.norms.append({"weight": weight, "epsilon": norm.eps * share})

    def __call__(self, x: Any) -> Any:
        q, k, v = self.to_heads(x)
        return self.tt.rms_norm(q, **self.norms[0]), self.tt.rms_norm(k, **self.norms[1]), v


class RotaryAttention(Layer):
    def __init__(self, target: Target, head_size: int) -> None:
        super().__init__(target)
        pairs = (head_size + -head_size % TILE) // 2
        # A matmul turns each pair (a, b) into (-b, a), where slicing would cut through tiles.
        quarter_turn = torch.tensor([[0.0, 1.0], [-1.0, 0.0]])
        self.turn = self.session.put(torch.block_diag(*[quarter_turn] * pairs))
        self.attend = Attend(target, head_size)

    def rotate(self, x: Any, cos: Any, sin: Any) -> Any:
        tt, exact = self.tt, Target(self.session, "bfloat16", "HiFi4").arithmetic()
        turned = tt.matmul(x, self.turn, compute_kernel_config=exact)
        return tt.add(tt.multiply(x, cos), tt.multiply(turned, sin))

    def __call__(self, q: Any, k: Any, v: Any, angles: Sequence[Any]) -> Any:
        return self.attend(self.rotate(q, *angles), self.rotate(k, *angles), v)


def _some_tokens(tt: Any, x: Any, start: int, stop: int) -> Any:
    count, _, width = x.shape
    return tt.slice(x, [0, start, 0], [count, stop, width])


class Stream(Layer):
    """The image's half of a double block, or the text's."""

    def __init__(self, target: Target, norm: Any, heads: NormedHeads, out: Any, mlp: Any) -> None:
        super().__init__(target)
        self.modulation, self.heads = Modulation(target, norm.linear, ADALN_ZERO), heads
        self.out = from_heads(target, *weight_and_bias(out), heads.to_heads.heads)
        self.mlp = FeedForward(target, mlp)

    def before(self, x: Any, m: dict[str, Any]) -> Any:
        return self.heads(self.modulate(x, m["shift"], m["scale"], _NORM_EPS))

    def after(self, x: Any, m: dict[str, Any], attended: Any) -> Any:
        x = self.add_product(x, self.out(attended), m["gate"])
        mixed = self.mlp(self.modulate(x, m["shift_mlp"], m["scale_mlp"], _NORM_EPS))
        return self.add_product(x, mixed, m["gate_mlp"])


class DoubleBlock(Layer):
    def __init__(self, target: Target, source: Any) -> None:
        super().__init__(target)
        a = source.attn
        heads = NormedHeads(target, (a.to_q, a.to_k, a.to_v), (a.norm_q, a.norm_k), a.heads)
        self.image = Stream(target, source.norm1, heads, a.to_out[0], source.ff)
        layers, norms = (a.add_q_proj, a.add_k_proj, a.add_v_proj), (a.norm_added_q, a.norm_added_k)
        heads = NormedHeads(target, layers, norms, a.heads)
        self.text = Stream(target, source.norm1_context, heads, a.to_add_out, source.ff_context)
        self.attention = RotaryAttention(target, a.head_dim)

    def __call__(self, image: Any, text: Any, condition: Any, angles: Sequence[Any]) -> Any:
        tt, seam, end = self.tt, image.shape[1], image.shape[1] + text.shape[1]
        for_image, for_text = self.image.modulation(condition), self.text.modulation(condition)
        pairs = zip(
            self.image.before(image, for_image), self.text.before(text, for_text), strict=True
        )
        q, k, v = (tt.concat(list(pair), dim=2) for pair in pairs)
        attended = self.attention(q, k, v, angles)
        return (
            self.image.after(image, for_image, _some_tokens(tt, attended, 0, seam)),
            self.text.after(text, for_text, _some_tokens(tt, attended, seam, end)),
        )


class SingleBlock(Layer):
    def __init__(self, target: Target, source: Any) -> None:
        super().__init__(target)
        a = source.attn
        self.modulation = Modulation(target, source.norm.linear, ("shift", "scale", "gate"))
        self.heads = NormedHeads(target, (a.to_q, a.to_k, a.to_v), (a.norm_q, a.norm_k), a.heads)
        self.attention = RotaryAttention(target, a.head_dim)
        self.up = Linear(target, *weight_and_bias(source.proj_mlp), activation="gelu_tanh")
        # One layer reads attention and the MLP side by side. Two layers save joining them.
        weight, bias = weight_and_bias(source.proj_out)
        self.out = from_heads(target, weight[:, : a.inner_dim], bias, a.heads)
        self.down = Linear(target, weight[:, a.inner_dim :], torch.zeros_like(bias))

    def __call__(self, x: Any, condition: Any, angles: Sequence[Any]) -> Any:
        m = self.modulation(condition)
        normed = self.modulate(x, m["shift"], m["scale"], _NORM_EPS)
        q, k, v = self.heads(normed)
        attended = self.out(self.attention(q, k, v, angles))
        return self.add_product(x, self.tt.add(attended, self.down(self.up(normed))), m["gate"])


class Flux(Model):
    cache_context = nullcontext  # FluxPipeline names each call for diffusers' caches

    def __init__(self, target: Target, source: Any) -> None:
        super().__init__(target, source)
        if kinds := {type(one).__name__ for one in source.attn_processors.values()} - {
            "FluxAttnProcessor"
        }:
            refuse(f"a Flux with {kinds.pop()}")
        self.to_image_tokens = Linear(target, *weight_and_bias(source.x_embedder))
        self.to_text_tokens = Linear(target, *weight_and_bias(source.context_embedder))
        self.double_blocks = [DoubleBlock(target, one) for one in source.transformer_blocks]
        self.single_blocks = [SingleBlock(target, one) for one in source.single_transformer_blocks]
        self.modulation = Modulation(target, source.norm_out.linear, ("scale", "shift"))
        self.to_patches = Linear(target, *weight_and_bias(source.proj_out))
        self.embedder = host_copy(source.time_text_embed)
        self.positions = source.pos_embed

    @torch.no_grad()
    def __call__(
        self,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        pooled_projections: torch.Tensor,
        timestep: torch.Tensor,
        img_ids: torch.Tensor,
        txt_ids: torch.Tensor,
        guidance: torch.Tensor | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
    ) -> Any:
        if joint_attention_kwargs:
            refuse(f"joint_attention_kwargs, here {sorted(joint_attention_kwargs)}")
        tt, put = self.tt, self.session.put
        scalars = [1000 * one.float().cpu() for one in (timestep, guidance) if one is not None]
        embedded = self.embedder(*scalars, pooled_projections.float().cpu())
        condition = tt.silu(put(embedded[:, None]))
        # The cosines and sines: (tokens, head size) -> (1, 1, tokens, padded head size)
        tables = self.positions(torch.cat([img_ids, txt_ids]).cpu())
        angles = [put(pad_heads(table.T, 1).T[None, None]) for table in tables]

        image = self.to_image_tokens(put(hidden_states))
        text = self.to_text_tokens(put(encoder_hidden_states))
        for block in self.double_blocks:
            image, text = block(image, text, condition, angles)
        x = tt.concat([image, text], dim=1)
        for single in self.single_blocks:
            x = single(x, condition, angles)
        m, image = self.modulation(condition), _some_tokens(tt, x, 0, len(img_ids))
        x = self.to_patches(self.modulate(image, m["shift"], m["scale"], _NORM_EPS))

        output = self.session.get(x).to(hidden_states)
        return Transformer2DModelOutput(output) if return_dict else (output,)
