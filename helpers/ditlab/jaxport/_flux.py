"""A Flux pipeline whose four models run on JAX."""

import copy
import functools
import warnings
from typing import Any

import diffusers
import jax
import numpy as np
import torch
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from diffusers.pipelines.flux.pipeline_output import FluxPipelineOutput
from diffusers.utils.torch_utils import randn_tensor
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ditlab.common._checks import whole_number
from ditlab.common._devices import jax_device
from ditlab.flux._inputs import STEP, check_finite, pack, prompt_list, resolve, to_pictures
from ditlab.flux._pipeline import notice_prompts
from ditlab.jaxport._bridge import Arrays, to_numpy, to_torch
from ditlab.jaxport._flux_stages import Stages
from ditlab.jaxport._sharding import checked_mesh, partition_spec, place, sharded_share

_MOST_STEPS = 1000
_OUTPUT_TYPES = ("pil", "np", "pt", "latent")


def to_jax(pipe: diffusers.FluxPipeline, *, mesh: Mesh | None = None) -> "JaxFlux":
    """Return a pipeline that runs on JAX, with a copy of the weights. `pipe` stays as it is.

    Args:
        mesh: devices with the axes "data" and "model". Prompts are split over the first, and the
            transformer's and T5's weights over the second. By default, one device.
    """
    return JaxFlux(pipe, mesh)


class JaxFlux:
    """Called like FluxPipeline. Each new size or batch size compiles once; nothing else does.

    Attributes:
        weights: the JAX arrays, by model ("clip", "t5", "transformer", "vae") and by torch name.
        sharded_share: for each model, the share of its bytes that is split over the devices.
    """

    def __init__(self, pipe: diffusers.FluxPipeline, mesh: Mesh | None = None) -> None:
        self._stages = stages = Stages(pipe)
        self._tokenizers = pipe.tokenizer, pipe.tokenizer_2
        self._scheduler, self._dtype = copy.deepcopy(pipe.scheduler), pipe.transformer.dtype
        if mesh is None:
            mesh = Mesh(np.array([[jax_device()]]), ("data", "model"))
        self._mesh = checked_mesh(mesh, pipe.transformer.config.num_attention_heads)
        self.weights = {
            model: {
                name: place(
                    array, self._mesh, partition_spec(name) if is_large else PartitionSpec()
                )
                for name, array in arrays.items()
            }
            for model, arrays in stages.weights.items()
            for is_large in [model in ("transformer", "t5")]
        }
        self.sharded_share = {
            model: sharded_share(arrays, functools.partial(_spec_in, arrays))
            for model, arrays in self.weights.items()
        }
        self._notice_copied_matrices()
        stages.weights = {}  # they would keep the torch pipeline's memory alive
        whole = NamedSharding(self._mesh, PartitionSpec())  # so that every host can read results
        self._embed, self._denoise, self._decode = (
            jax.jit(stage, out_shardings=whole)
            for stage in (stages.embed, self._loop, stages.decode)
        )

    def _notice_copied_matrices(self) -> None:
        copied = [
            name
            for name, array in self.weights["transformer"].items()
            if "blocks." in name and ".lora_" not in name and array.ndim == 2
            if array.is_fully_replicated
        ]
        if copied and self._mesh.shape["model"] > 1:
            warnings.warn(
                f"Only {self.sharded_share['transformer']:.0%} of the transformer is sharded. "
                f"Every device holds all of {copied[0]}, and of {len(copied) - 1} such matrices.",
                stacklevel=4,
            )

    def _loop(
        self, weights: Arrays, latents: Any, text: Any, sigmas: Any, steps: Any, guidance: Any
    ) -> jax.Array:
        def step(i: jax.Array, latents: jax.Array) -> jax.Array:
            pair = jax.lax.dynamic_slice_in_dim(sigmas, i, 2)
            return self._stages.step(weights, latents, text, pair, guidance)

        return jax.lax.fori_loop(0, steps, step, latents)

    def __call__(
        self,
        prompt: str | list[str],
        prompt_2: str | list[str] | None = None,
        *,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int | None = None,
        sigmas: list[float] | None = None,
        guidance_scale: float | None = None,
        num_images_per_prompt: int = 1,
        generator: torch.Generator | list[torch.Generator] | None = None,
        latents: torch.Tensor | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        max_sequence_length: int | None = None,
        **others: Any,
    ) -> Any:
        if unknown := [name for name, value in others.items() if value is not None]:
            raise ValueError(
                f"The JAX pipeline does not take {unknown[0]}. Use the torch one for it."
            )
        if output_type not in _OUTPUT_TYPES:
            raise ValueError(f"output_type must be one of {_OUTPUT_TYPES}, not {output_type!r}.")
        height, width, steps, guidance, length = resolve(
            self._stages.settings,
            height=height,
            width=width,
            steps=num_inference_steps if sigmas is None else len(sigmas),
            guidance=guidance_scale,
            text_tokens=max_sequence_length,
        )
        whole_number("steps", steps, 1, _MOST_STEPS)
        copies = whole_number("num_images_per_prompt", num_images_per_prompt, 1)
        ids = [one.repeat(copies, axis=0) for one in self._token_ids(prompt, prompt_2, length)]
        start = self._start(latents, generator, len(ids[0]), height // STEP, width // STEP)
        levels = self._levels(sigmas, steps, height * width // STEP**2)

        text = [*map(self._batch, self._embed(self.weights, *map(self._batch, ids)))]
        packed = np.asarray(
            self._denoise(self.weights, self._batch(start), text, levels, steps, guidance)
        )
        images: Any = to_torch(packed).flatten(1, 2)
        check_finite(images.isfinite().all())
        if output_type != "latent":
            # One picture on each data shard at a time, so that memory does not grow with the batch.
            ways = self._mesh.shape["data"] if len(packed) % self._mesh.shape["data"] == 0 else 1
            parts = map(self._batch, np.split(packed, len(packed) // ways))
            pixels = np.concatenate([self._decode(self.weights, part) for part in parts])
            outputs = {"pil": to_pictures(pixels), "np": pixels}
            images = outputs.get(output_type, torch.from_numpy(pixels).movedim(-1, 1))
        return FluxPipelineOutput(images=images) if return_dict else (images,)

    def _batch(self, array: Any) -> jax.Array:
        return place(np.asarray(array), self._mesh, PartitionSpec("data"))

    def _token_ids(self, prompt: Any, prompt_2: Any, length: int) -> list[np.ndarray]:
        texts = prompt_list(prompt), prompt_list(prompt_2 or prompt)
        if len(texts[0]) != len(texts[1]):
            raise ValueError("prompt and prompt_2 must hold the same number of prompts.")
        notice_prompts(self._stages.settings, self._tokenizers, prompt, prompt_2, length)
        limits = self._tokenizers[0].model_max_length, length
        return [
            np.array(
                tokenize(text, padding="max_length", max_length=limit, truncation=True).input_ids,
                np.int32,
            )
            for tokenize, text, limit in zip(self._tokenizers, texts, limits, strict=True)
        ]

    def _start(self, given: Any, generator: Any, count: int, rows: int, columns: int) -> np.ndarray:
        channels = self._stages.channels
        if given is not None:
            if tuple(given.shape) != (shape := (count, rows * columns, 4 * channels)):
                raise ValueError(f"latents must have the shape {shape}, not {tuple(given.shape)}.")
            return to_numpy(given.to(self._dtype).unflatten(1, (rows, columns)))
        if isinstance(generator, list) and len(generator) != count:
            raise ValueError(f"Pass one generator, or one for each of the {count} pictures.")
        # Drawn by torch, since JAX would give other noise for the same seed.
        grid = (count, channels, 2 * rows, 2 * columns)
        return pack(to_numpy(randn_tensor(grid, generator, dtype=self._dtype)))

    def _levels(self, sigmas: Any, steps: int, tokens: int) -> np.ndarray:
        """Return the noise levels, padded to one length so that no step count compiles anew."""
        scheduler, c = copy.deepcopy(self._scheduler), self._scheduler.config
        mu = calculate_shift(
            tokens, c.base_image_seq_len, c.max_image_seq_len, c.base_shift, c.max_shift
        )
        sigmas = np.linspace(1, 1 / steps, steps) if sigmas is None else sigmas
        scheduler.set_timesteps(sigmas=sigmas, mu=mu)
        return np.pad(scheduler.sigmas.numpy(), (0, _MOST_STEPS - steps))


def _spec_in(arrays: Arrays, name: str) -> PartitionSpec:
    return PartitionSpec() if arrays[name].is_fully_replicated else arrays[name].sharding.spec
