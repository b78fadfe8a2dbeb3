"""Write a DiT and its VAE as a bundle, which `ditlab.deploy` runs without torch."""

from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from diffusers import AutoencoderKL, AutoencoderTiny, DiTTransformer2DModel

from ditlab.common._files import PathLike
from ditlab.dit._labels import class_names
from ditlab.jaxport._bridge import Arrays, as_function
from ditlab.jaxport._vae import Decoder
from ditlab.jaxport._writer import writing
from ditlab.vae import VAE


def export_dit(
    model: DiTTransformer2DModel,
    vae: VAE,
    folder: PathLike,
    *,
    platforms: Sequence[str] | None = None,
) -> Path:
    """Write a bundle, and return its folder. `export` describes `folder` and `platforms`."""
    _check_portable(model, vae)
    channels, side = model.config.in_channels, model.config.sample_size
    null, decoder = model.config.num_embeds_ada_norm, Decoder(vae)
    arrays, apply = as_function(model)
    dtype = next(iter(arrays.values())).dtype

    def predict(
        weights: Arrays,
        latents: jax.Array,
        timestep: jax.Array,
        label: jax.Array,
        scales: jax.Array,
    ) -> jax.Array:
        """Return the noise, guided by a scale for each channel, and any variance channels."""
        wanted, plain = apply(
            weights["dit"],
            jnp.repeat(latents, 2, axis=0).astype(dtype),
            timestep=jnp.repeat(timestep, 2),
            class_labels=jnp.append(label, null),
        ).astype(jnp.float32)
        push = (scales - 1)[:, None, None] * (wanted - plain)[:channels]
        return jnp.concatenate([wanted[:channels] + push, wanted[channels:]])[None]

    def decode(weights: Arrays, latents: jax.Array) -> jax.Array:
        return decoder(weights["vae"], jnp.moveaxis(latents, 1, 3))

    pixels = side * 2 ** (len(vae.config.block_out_channels) - 1)
    manifest = {
        "kind": "dit",
        "sizes": [[pixels, pixels]],
        "latent_shape": [channels, side, side],
        "class_names": class_names(model),
    }
    weights = {"dit": arrays, "vae": decoder.take_weights()}
    latents, number = np.zeros((1, channels, side, side), np.float32), np.zeros(1, np.int32)
    with writing(Path(folder).expanduser(), manifest, weights, platforms) as writer:
        inputs = {"timestep": number, "label": number, "scales": np.ones(channels, np.float32)}
        writer.function("predict", predict, ["dit"], latents=latents, **inputs)
        writer.function("decode", decode, ["vae"], latents=latents)
    return Path(folder).expanduser()


def _check_portable(model: DiTTransformer2DModel, vae: VAE) -> None:
    if type(model) is not DiTTransformer2DModel:
        raise ValueError(
            f"Pass a DiT as load_dit or train gives it, not a {type(model).__name__}. Export it "
            "before it is accelerated, compiled or wrapped."
        )
    if type(vae) not in (AutoencoderKL, AutoencoderTiny):
        raise ValueError(f"Pass a VAE as load_vae gives it, not a {type(vae).__name__}.")
    if getattr(vae, "use_tiling", False):
        raise ValueError("A bundle does not reproduce tiling. Call vae.disable_tiling().")
    if vae.config.latent_channels != model.config.in_channels:
        raise ValueError(
            f"This DiT draws latents of {model.config.in_channels} channels, and this VAE decodes "
            f"{vae.config.latent_channels}. Pass the VAE that encoded its training pictures."
        )
