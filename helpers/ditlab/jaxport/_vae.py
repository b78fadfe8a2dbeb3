"""The VAE's decoder, rearranged for XLA. It computes the same, from the same weights.

On a CPU, XLA convolves more slowly than torch, and transposes around every convolution unless
channels come last. So the layers here keep them last, and the upsamplers do less work.
"""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from diffusers import AutoencoderKL

from ditlab.common._kernels import has_hooks
from ditlab.jaxport._bridge import Arrays, as_function, precision_of

# After doubling, an even pixel's 3 taps fall on 2 source pixels as (0, 1+2), an odd one's (0+1, 2).
_FOLD = np.array([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]])


class Decoder:
    """Any VAE's decoder, without its encoder. A plain one takes the faster way below."""

    def __init__(self, vae: Any) -> None:
        layers = dict(vae.named_children())
        parts = [(name, layers[name]) for name in ("post_quant_conv", "decoder") if name in layers]
        self._weights, self._apply = as_function(torch.nn.Sequential(OrderedDict(parts)))
        self._is_plain, self._config = is_plain(vae), vae.config

    def take_weights(self) -> Arrays:
        """Hand them over, once, so that they do not keep the torch model's memory alive."""
        weights, self._weights = self._weights, {}
        return weights

    def __call__(self, weights: Arrays, latents: jax.Array) -> jax.Array:
        """Latents (n, h, w, channels) -> float32 pixels (n, height, width, 3) from 0 to 1."""
        latents = latents / self._config.scaling_factor + (self._config.shift_factor or 0)
        latents = latents.astype(next(iter(weights.values())).dtype)
        if self._is_plain:
            with precision_of(weights):
                pixels = decode(weights, latents, self._config)
        else:
            pixels = jnp.moveaxis(self._apply(weights, jnp.moveaxis(latents, 3, 1)), 1, 3)
        return (pixels.astype(jnp.float32) / 2 + 0.5).clip(0, 1)


def is_plain(vae: Any) -> bool:
    """Say whether a VAE is built as Stable Diffusion's and Flux's are, and is still unaltered."""
    if type(vae) is not AutoencoderKL or set(vae.config.up_block_types) != {"UpDecoderBlock2D"}:
        return False
    is_altered = any(
        hasattr(part, "base_layer")
        or getattr(part, "padding_mode", "zeros") != "zeros"
        or has_hooks(part)
        for part in vae.modules()
    )
    return vae.config.act_fn == "silu" and vae.config.mid_block_add_attention and not is_altered


def _convolve(x: jax.Array, kernel: jax.Array, padding: Any = "SAME") -> jax.Array:
    layout = ("NHWC", "OIHW", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=layout)


def decode(weights: Arrays, x: jax.Array, config: Any) -> jax.Array:
    """Latents (n, h, w, channels) -> pixels (n, 8h, 8w, 3). `weights` has the VAE's own names."""

    def conv(name: str, x: jax.Array) -> jax.Array:
        if f"{name}.weight" not in weights:
            return x
        return _convolve(x, weights[f"{name}.weight"]) + weights[f"{name}.bias"]

    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def group_mean(x: jax.Array) -> jax.Array:
        groups = x.mean(1).mean(1).reshape(len(x), config.norm_num_groups, -1)
        return jnp.broadcast_to(groups.mean(2, keepdims=True), groups.shape).reshape(
            len(x), 1, 1, -1
        )

    def norm(name: str, x: jax.Array) -> jax.Array:
        centred = x.astype(jnp.float32) - group_mean(x.astype(jnp.float32))
        scale = jax.lax.rsqrt(group_mean(centred**2) + 1e-6) * weights[f"{name}.weight"]
        return (centred * scale + weights[f"{name}.bias"]).astype(x.dtype)

    def residual(name: str, x: jax.Array) -> jax.Array:
        hidden = conv(f"{name}.conv1", jax.nn.silu(norm(f"{name}.norm1", x)))
        hidden = conv(f"{name}.conv2", jax.nn.silu(norm(f"{name}.norm2", hidden)))
        return conv(f"{name}.conv_shortcut", x) + hidden

    def attention(name: str, x: jax.Array) -> jax.Array:
        tokens = norm(f"{name}.group_norm", x).reshape(len(x), -1, 1, x.shape[-1])
        mixed = jax.nn.dot_product_attention(*(linear(f"{name}.to_{p}", tokens) for p in "qkv"))
        return x + linear(f"{name}.to_out.0", mixed).reshape(x.shape)

    def upsample(name: str, x: jax.Array) -> jax.Array:
        """Double and then convolve, as four 2x2 convolutions before doubling: 4/9 of the work."""
        kernel, (count, height, width, _) = weights[f"{name}.weight"], x.shape
        fold = _FOLD.astype(kernel.dtype)
        parts = [
            [
                _convolve(
                    x, fold[row] @ kernel @ fold[column].T, [(1 - row, row), (1 - column, column)]
                )
                for column in (0, 1)
            ]
            for row in (0, 1)
        ]
        # (n, height, 2, width, 2, channels)
        woven = jnp.stack([jnp.stack(pair, axis=3) for pair in parts], axis=2)
        return woven.reshape(count, 2 * height, 2 * width, -1) + weights[f"{name}.bias"]

    x = conv("decoder.conv_in", conv("post_quant_conv", x))
    x = attention("decoder.mid_block.attentions.0", residual("decoder.mid_block.resnets.0", x))
    x = residual("decoder.mid_block.resnets.1", x)
    for block in range(len(config.up_block_types)):
        for layer in range(config.layers_per_block + 1):
            x = residual(f"decoder.up_blocks.{block}.resnets.{layer}", x)
        if block < len(config.up_block_types) - 1:
            x = upsample(f"decoder.up_blocks.{block}.upsamplers.0.conv", x)
    return conv("decoder.conv_out", jax.nn.silu(norm("decoder.conv_norm_out", x)))
