"""The quality gate: judge samplers and precisions against the official recipe.

On the mini it takes about an hour of one core. With real weights and a GPU:

    python benchmarks/fast_quality.py --model xl-256 --samples 1000

It exits with an error if `ditlab.fast.RECIPE`, or a precision that `accelerate` may pick, fails.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from machine import describe
from samples import latent_set, picture_set, training_set, weights_tag

import ditlab
from ditlab.fast import RECIPE, accelerate, forms
from ditlab.quality import Gate, Judge, features, psnr

# (sampler, steps, guidance interval)
RECIPES = [
    ("ddpm", 20, (300, 800)),
    ("dpm++", 20, (300, 800)),
    ("dpm++", 16, None),
    ("dpm++", 16, (200, 800)),
    ("dpm++", 12, (200, 800)),
    ("dpm++", 8, (200, 800)),
    ("dpm++", 2, None),
]
SAME_PICTURES = 16  # how many are compared by PSNR


def code_tag() -> str:
    """What an accelerated model's samples depend on besides its weights, so that none is stale."""
    package = Path(ditlab.__file__).parent
    files = [*sorted(package.glob("fast/*.py")), *package.rglob("*kernels.py")]
    return "".join(file.read_text(encoding="utf-8") for file in files) + describe()


@dataclass
class Sampler:
    """Draws sets of pictures from one DiT and VAE, in any precision."""

    model: Any
    vae: Any
    labels: list[int]

    def latents(self, count: int, form: str = "", **options: Any) -> torch.Tensor:
        model = accelerate(self.model, form, compile=False, verbose=False) if form else self.model
        tag = weights_tag(self.model) + (form and form + code_tag())
        return latent_set(model, self.labels[:count], tag, **options)

    def decode(self, latents: torch.Tensor, form: str = "") -> list[Any]:
        vae = accelerate(self.vae, form, verbose=False) if form else self.vae
        return picture_set(vae, latents, form + code_tag() if form else str(vae.dtype))

    def draw(self, count: int, form: str = "", **options: Any) -> list[Any]:
        # Winograd saves half the time, and its own row shows that it changes nothing.
        exact = "fp32-winograd" if self.vae.device.type == "cpu" else "fp32"
        return self.decode(self.latents(count, form, **options), exact)


def row(gate: Gate, options: Any, scores: Any, dit: str = "", vae: str = "") -> dict[str, Any]:
    low, high = options.get("guidance_interval") or (0, 999)
    recipe = {"sampler": options["sampler"], "steps": options["steps"], "low": low, "high": high}
    return {**recipe, "dit": dit, "vae": vae, **scores, "fails": " ".join(gate.faults(scores))}


def same_picture_scores(sampler: Sampler, count: int, dit: str = "", vae: str = "") -> Any:
    """Another precision or kernel, in the DiT or in the VAE, should keep the same pictures."""
    options = {**RECIPE, "seed": 1}
    if dit:
        return {"psnr": psnr(sampler.draw(count, dit, **options), sampler.draw(count, **options))}
    latents = sampler.latents(count, **options)
    return {"psnr": psnr(sampler.decode(latents, vae), sampler.decode(latents))}


def judge(source: str, samples: int) -> Iterator[dict[str, Any]]:
    model = ditlab.load_dit(source)
    classes = model.config.num_embeds_ada_norm
    if source != "mini" and classes != 1000:
        sys.exit("The judge knows only the mini's classes and ImageNet's. Pass mini or xl-256.")
    labels = [i * max(1, classes // samples) % classes for i in range(samples)]
    sampler, namer = Sampler(model, ditlab.load_vae(), labels), Judge()
    if source == "mini":
        _, known_labels, known = training_set()
        namer = Judge(known, known_labels)

    first, second = (features(sampler.draw(samples, seed=seed)) for seed in (0, 1))
    gate = Gate(first, second, labels, namer)
    print(
        f"{samples} samples a set. To pass: accuracy of {gate.least_accuracy:.1f}% or more, KID of "
        f"{gate.most_kid:.3g} or less, PSNR of {gate.least_psnr:g} dB or more."
    )
    yield row(gate, {"sampler": "ddpm", "steps": 250}, gate.scores(second))
    recipes = [dict(zip(RECIPE, one, strict=True)) for one in RECIPES]
    for options in recipes + [RECIPE] * (RECIPE not in recipes):
        yield row(gate, options, gate.scores(sampler.draw(samples, **options, seed=1)))

    for form in dict.fromkeys(["fp32", "fp16", "bf16", *forms(model)]):
        scores = same_picture_scores(sampler, SAME_PICTURES, dit=form)
        if form == forms(model)[-1]:  # the lowest precision is also judged as a whole set
            scores |= gate.scores(sampler.draw(samples, form, **RECIPE, seed=1))
        yield row(gate, RECIPE, scores, dit=form)
    for form in dict.fromkeys([*forms(sampler.vae), "bf16"]):
        yield row(gate, RECIPE, same_picture_scores(sampler, SAME_PICTURES, vae=form), vae=form)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mini", help="or ImageNet weights, as load_dit takes")
    parser.add_argument("--samples", type=int, default=96, help="in each set")
    parser.add_argument("--csv", type=Path, help="where to save the table")
    args = parser.parse_args()
    if args.samples < 2:
        parser.error("--samples must be at least 2")

    torch.set_grad_enabled(False)
    rows = []
    for row in judge(args.model, args.samples):
        rows.append(row)
        cells = (f"{k} {v:.4g}" if type(v) is float else f"{k} {v}" for k, v in row.items() if v)
        print(*cells, sep=", ", flush=True)
    table, path = pd.DataFrame(rows), args.csv or ditlab.output_path("fast_quality.csv")
    table[[*table.columns.drop("fails"), "fails"]].to_csv(path, index=False, float_format="%.4g")
    print(f"The table: {path}")
    if len(failed := table.query("(dit != '' or vae != '') and fails != ''")):
        sys.exit(f"These fail with the fast recipe:\n{failed.to_string(index=False)}")


if __name__ == "__main__":
    main()
