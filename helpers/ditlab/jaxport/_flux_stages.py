"""Flux's stages as pure JAX functions, which both the JAX pipeline and a bundle are made of."""

import diffusers
import jax
import jax.numpy as jnp
import numpy as np

from ditlab.flux._pipeline import settings_of
from ditlab.jaxport._bridge import Arrays, as_function
from ditlab.jaxport._support import check_portable
from ditlab.jaxport._vae import Decoder


class Stages:
    """Each stage takes `weights`, a dict of four dicts of arrays, as its first argument."""

    def __init__(self, pipe: diffusers.FluxPipeline) -> None:
        self.settings = settings_of(pipe)
        check_portable(pipe)
        self._decoder = Decoder(pipe.vae)
        modules = {"clip": pipe.text_encoder, "t5": pipe.text_encoder_2}
        self.weights: dict[str, Arrays] = {}
        self._apply = {}
        for name, module in (modules | {"transformer": pipe.transformer}).items():
            self.weights[name], self._apply[name] = as_function(module)
        self.weights["vae"] = self._decoder.take_weights()
        self.dtype = next(iter(self.weights["transformer"].values())).dtype
        self.channels = pipe.transformer.config.in_channels // 4
        self._guided = pipe.transformer.config.guidance_embeds

    def embed(self, weights: Arrays, clip_ids: jax.Array, t5_ids: jax.Array) -> list[jax.Array]:
        """Token ids (n, length) -> T5's states (n, length, width) and CLIP's vector (n, width)."""
        states = self._apply["t5"](weights["t5"], t5_ids)
        pooled = self._apply["clip"](weights["clip"], clip_ids, pick="pooler_output")
        return [states.astype(self.dtype), pooled.astype(self.dtype)]

    def step(
        self,
        weights: Arrays,
        latents: jax.Array,
        text: list[jax.Array],
        sigmas: jax.Array,
        guidance: jax.Array,
    ) -> jax.Array:
        """Take packed latents (n, rows, columns, 4 * channels) from sigmas[0] to sigmas[1]."""
        count, rows, columns, _ = latents.shape
        ids = np.indices((1, rows, columns), dtype=np.float32).reshape(3, -1).T
        velocity = self._apply["transformer"](
            weights["transformer"],
            hidden_states=latents.reshape(count, rows * columns, -1),
            encoder_hidden_states=text[0],
            pooled_projections=text[1],
            timestep=jnp.full(count, 1000 * sigmas[0]).astype(self.dtype) / 1000,
            guidance=jnp.full(count, guidance) if self._guided else None,
            img_ids=ids,
            txt_ids=np.zeros((text[0].shape[1], 3), np.float32),
        ).reshape(latents.shape)
        return (latents + (sigmas[1] - sigmas[0]) * velocity).astype(latents.dtype)

    def decode(self, weights: Arrays, latents: jax.Array) -> jax.Array:
        """Packed latents -> float32 pixels (n, height, width, 3) from 0 to 1."""
        count, rows, columns, _ = latents.shape
        # (n, rows, columns, channels, y, x) -> (n, rows, y, columns, x, channels)
        grid = jnp.einsum("nrckyx->nrycxk", latents.reshape(count, rows, columns, -1, 2, 2))
        return self._decoder(weights["vae"], grid.reshape(count, 2 * rows, 2 * columns, -1))
