"""Score the tiny VAE against Stable Diffusion's, on samples that it was not trained on."""

import argparse
import functools
import random
from pathlib import Path

import torch
from PIL import Image, ImageOps
from samples import latent_set, picture_set, weights_tag
from sklearn.datasets import load_sample_image
from torch.utils.flop_counter import FlopCounterMode

import ditlab
from ditlab.datasets import scenes
from ditlab.quality import psnr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vae", default="tiny")
    parser.add_argument("--picture", type=Path, default=ditlab.output_path("compared.jpg"))
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    tiny, plain = ditlab.load_vae(args.vae), ditlab.load_vae()
    exact = ditlab.fast.accelerate(plain, "fp32-winograd" if plain.device.type == "cpu" else "fp32")
    dit, rng = ditlab.load_dit(), random.Random(0)
    prompts = [scenes.describe(*pair, None, rng) for pair in scenes.WITHHELD[:8]]
    packed = ditlab.load_flux()(prompts, output_type="latent", generator=torch.manual_seed(0))
    photograph = ImageOps.fit(Image.fromarray(load_sample_image("china.jpg")), (256, 256))
    sets = {
        "mini DiT": latent_set(dit, [*range(24)] * 2, weights_tag(dit), steps=25),
        "mini Flux": ditlab.diffusion.unpack(packed.images, 16, 16),
        "a photograph": ditlab.encode(plain, [photograph]),
    }
    shown: list[tuple[Image.Image, Image.Image]] = []
    print("| Latents | Pictures | PSNR, dB | The worst picture's |\n|---|---|---|---|")
    for (name, latents), count in zip(sets.items(), (3, 1, 1), strict=True):
        pair = picture_set(exact, latents, exact.form), ditlab.decode(tiny, latents)
        worst = min(psnr([a], [b]) for a, b in zip(*pair, strict=True))
        print(f"| {name} | {len(latents)} | {psnr(*pair):.1f} | {worst:.1f} |")
        shown += [*zip(*pair, strict=True)][::6][:count]
    drawn = picture_set(exact, sets["mini DiT"], exact.form)[:8]
    again = ditlab.decode(tiny, ditlab.encode(tiny, drawn))
    print(f"Its encoder, and then its decoder: {psnr(again, drawn):.1f} dB")

    first = sets["mini DiT"][:1]
    work = {"SD": functools.partial(ditlab.decode, plain, first, progress=False)}
    work["tiny"] = functools.partial(ditlab.decode, tiny, first, progress=False)
    for name, took in ditlab.measure_all(work).items():
        with FlopCounterMode(display=False) as counter:
            work[name]()
        print(f"{name}: {counter.get_total_flops() / 1e9:.2f} GFLOP at 128 px, {took}")
    tiles = [pair[row] for row in (0, 1) for pair in shown]
    captions = [name for name in ("SD decoder", "tiny decoder") for _ in shown]
    ditlab.make_grid(tiles, captions, columns=len(shown), size=256).save(args.picture, quality=90)
    print(f"The two side by side: {args.picture}")


if __name__ == "__main__":
    main()
