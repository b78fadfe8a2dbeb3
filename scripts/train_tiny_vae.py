"""Train the tiny VAE and write data/tiny_vae. Run it again to resume.

    python scripts/train_tiny_vae.py [--work FOLDER] [--out FOLDER]

It learns to repeat what Stable Diffusion's decoder makes of the two minis' samples.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderTiny
from torch.nn.functional import l1_loss, mse_loss
from torch.nn.utils import parametrize

import ditlab
from ditlab import training
from ditlab.datasets import scenes

FIRST_SEED, SET_SIZE = 1000, 24  # lower seeds are left for judging it
SIZES = {
    "decoder_block_out_channels": (48,) * 4,
    "num_decoder_blocks": (4, 3, 2, 0),  # at 16, 32, 64 and 128 px, where each costs 4 times more
    "encoder_block_out_channels": (24,) * 4,
    "num_encoder_blocks": (0, 1, 2, 3),
}


def sample(dit: Any, flux: Any, seed: int) -> torch.Tensor:
    """Return one set of latents. Every fourth set is the mini Flux's."""
    rng = random.Random(seed)
    if seed % 4 != 3:
        sampler, scale = rng.choice(["ddpm", "dpm++"]), rng.uniform(1, 5)
        options: Any = {"sampler": sampler, "steps": 16, "cfg_scale": scale, "seed": seed}
        return ditlab.sample_latents(dit, range(SET_SIZE), **options)
    choices: list[Any] = [scenes.SUBJECTS, [*scenes.SETTINGS], [*scenes.SIZES]]
    prompts = []
    for _ in range(SET_SIZE):
        subject, setting, size = map(rng.choice, choices)
        prompts.append(scenes.describe(subject, setting, size, rng))
    packed = flux(
        prompts,
        height=128,
        width=128,
        num_inference_steps=10,
        guidance_scale=rng.uniform(1.5, 5),
        output_type="latent",
        generator=torch.Generator().manual_seed(seed),
    ).images
    return torch.nn.functional.pixel_shuffle(packed.mT.unflatten(2, (8, 8)), 2).cpu()


def training_pairs(folder: Path, sets: int) -> list[torch.Tensor]:
    """Return latents (n, 4, 16, 16), and the bytes of their pictures (n, 3, 128, 128)."""
    paths = {seed: folder / f"pairs_{seed}.pt" for seed in range(FIRST_SEED, FIRST_SEED + sets)}
    if missing := [seed for seed, path in paths.items() if not path.exists()]:
        dit, flux = ditlab.load_dit(), ditlab.load_flux()
        vae = ditlab.fast.accelerate(ditlab.load_vae(device="cpu"), "fp32-winograd")
        for seed in missing:
            latents = sample(dit, flux, seed)
            pixels = np.stack([np.asarray(one) for one in ditlab.decode(vae, latents)])
            with ditlab.atomic(paths[seed]) as draft:
                torch.save([latents, torch.from_numpy(pixels).movedim(-1, 1)], draft)
    return [torch.cat(part) for part in zip(*map(torch.load, paths.values()), strict=True)]


class AsMatrix(torch.nn.Module):
    """Holds a 3x3 kernel as a matrix (outputs, inputs * 9), which is what Muon takes."""

    def forward(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix.unflatten(1, (-1, 3, 3))

    def right_inverse(self, kernel: torch.Tensor) -> torch.Tensor:
        return kernel.flatten(1)


def train(latents: torch.Tensor, pixels: torch.Tensor, steps: int, checkpoint: Path) -> Any:
    torch.manual_seed(0)
    vae = AutoencoderTiny(**SIZES).to(ditlab.pick_device())
    for layer in [*vae.modules()]:
        if isinstance(layer, torch.nn.Conv2d) and layer.in_channels == layer.out_channels:
            parametrize.register_parametrization(layer, "weight", AsMatrix())
    recipe = training.Recipe(
        steps=steps, batch_size=4, learning_rate=2e-3, warmup_steps=100, ema_decay=0.995
    )

    def loss(vae: Any, generator: torch.Generator, _: int) -> torch.Tensor:
        batch = torch.randint(len(latents), (recipe.batch_size,), generator=generator)
        layout = {"device": vae.device, "memory_format": torch.channels_last}
        latent, picture = latents[batch].to(**layout), (pixels[batch] / 127.5 - 1).to(**layout)
        drawn = vae.decoder(latent)
        # The squared error alone would settle for soft edges.
        decoding = mse_loss(drawn, picture) + 0.2 * l1_loss(drawn, picture)
        return 10 * decoding + 0.3 * mse_loss(vae.encoder(picture), latent)

    def optimizers(vae: Any) -> list[torch.optim.Optimizer]:
        return training.default_optimizers(vae, for_muon=lambda _: True)

    options: Any = {"data": [latents, pixels], "optimizers": optimizers, "checkpoint": checkpoint}
    trained = training.fit(vae, loss, recipe, **options).model
    plain = AutoencoderTiny(**SIZES)
    for name, parameter in plain.named_parameters():
        layer, _, kind = name.rpartition(".")
        parameter.data = getattr(trained.get_submodule(layer), kind).detach().cpu()
    return plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=ditlab.cache_path("tiny_vae"))
    parser.add_argument("--out", type=Path, default=ditlab.data_path("tiny_vae"))
    parser.add_argument("--sets", type=int, default=48, help=f"of {SET_SIZE} pictures each")
    parser.add_argument("--steps", type=int, default=9000)
    args = parser.parse_args()

    torch.set_flush_denormal(True)
    latents, pixels = training_pairs(args.work, args.sets)
    train(latents, pixels, args.steps, args.work / "checkpoint.pt").half().save_pretrained(args.out)


if __name__ == "__main__":
    main()
