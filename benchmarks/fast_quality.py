"""The quality gate: judge samplers and precisions against the official recipe.

On the mini it takes half an hour of one core with --reference-steps 40. With real weights:

    python benchmarks/fast_quality.py --model xl-256 --vae ema --samples 1000

Choose a recipe with one --seed, and take the verdict with another. It exits with an error if a
precision fails a score that the same recipe passes without it.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from block_reuse import with_reuse
from machine import describe
from samples import emoji_judge, latent_set, picture_set, weights_tag

import ditlab
from ditlab.datasets.emoji import CLASS_NAMES
from ditlab.fast import FASTER_RECIPE, RECIPE, accelerate, forms
from ditlab.quality import Gate, Judge, features, psnr

# (sampler, steps, guidance interval, whether blocks are reused)
RECIPES = [
    ("ddim", 16, (200, 800), False),
    ("dpm++", 12, (200, 800), True),
    ("dpm++", 2, None, False),
]
SAME_PICTURES = 16  # how many are compared by PSNR
_AT_ONCE = 48


def code_tag() -> str:
    """What an accelerated model's samples depend on besides its weights, so that none is stale."""
    package = Path(ditlab.__file__).parent
    files = [*sorted(package.glob("fast/_[a-z]*.py")), *package.rglob("*kernels.py")]
    return "".join(file.read_text(encoding="utf-8") for file in files) + describe()


@dataclass
class Sampler:
    """Draws sets of pictures from one DiT and VAE, in any precision."""

    model: Any
    vae: Any
    labels: list[int]
    seed: int = 1

    def latents(self, count: int, form: str = "", **options: Any) -> torch.Tensor:
        compiles = None if count > SAME_PICTURES else False
        model = (
            accelerate(self.model, form, compile=compiles, verbose=False) if form else self.model
        )
        tag = weights_tag(self.model) + (form and form + code_tag())
        return latent_set(model, self.labels[:count], tag, **{"seed": self.seed} | options)

    def reusing(self, **options: Any) -> list[Any]:
        options["progress"], parts = False, torch.tensor(self.labels).split(_AT_ONCE)
        latents = [
            ditlab.sample_latents(with_reuse(self.model), part, **options, seed=seed)
            for seed, part in enumerate(parts, start=1000 * self.seed)
        ]
        return self.decode(torch.cat(latents))

    def decode(self, latents: torch.Tensor, form: str = "") -> list[Any]:
        vae = accelerate(self.vae, form, verbose=False) if form else self.vae
        return picture_set(vae, latents, weights_tag(self.vae) + (form and form + code_tag()))

    def draw(self, count: int, form: str = "", **options: Any) -> list[Any]:
        return self.decode(self.latents(count, form, **options))


def row(gate: Gate, options: Any, scores: Any, **how: Any) -> dict[str, Any]:
    low, high = options.get("guidance_interval") or (0, 999)
    recipe = {"sampler": options["sampler"], "steps": options["steps"], "low": low, "high": high}
    how = {"reuse": False, "dit": "", "vae": ""} | how
    return {**recipe, **how, **scores, "fails": " ".join(gate.faults(scores))}


def same_picture_scores(sampler: Sampler, count: int, dit: str = "", vae: str = "") -> Any:
    """Another precision or kernel, in the DiT or in the VAE, should keep the same pictures."""
    if dit:
        return {"psnr": psnr(sampler.draw(count, dit, **RECIPE), sampler.draw(count, **RECIPE))}
    latents = sampler.latents(count, **RECIPE)
    return {"psnr": psnr(sampler.decode(latents, vae), sampler.decode(latents))}


def set_up(args: argparse.Namespace) -> tuple[Sampler, Gate, dict[str, Any]]:
    """Return the sampler, the gate that two reference sets make, and the second one's row."""
    model, count = ditlab.load_dit(args.model), args.samples
    classes, is_mini = model.config.num_embeds_ada_norm, ditlab.class_names(model) == [*CLASS_NAMES]
    if not is_mini and classes != 1000:
        sys.exit("The judge knows only the mini's classes and ImageNet's. Pass mini or xl-256.")
    labels = [i * max(1, classes // count) % classes for i in range(count)]
    vae = ditlab.load_vae(args.vae or ("tiny" if is_mini else "ema"))
    sampler = Sampler(model, vae, labels, args.seed + 2)
    official = {"sampler": "ddpm", "steps": args.reference_steps}
    first, second = (
        features(sampler.draw(count, args.form, **official, seed=args.seed + i)) for i in (0, 1)
    )
    gate = Gate(first, second, labels, emoji_judge(vae, 30) if is_mini else Judge())
    print(
        f"{count} samples a set. To pass: accuracy of {gate.least_accuracy:.1f}% or more, KID of "
        f"{gate.most_kid:.3g} or less, PSNR of {gate.least_psnr:g} dB or more."
    )
    return sampler, gate, row(gate, official, gate.scores(second))


def judge(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    (sampler, gate, reference), count = set_up(args), args.samples
    yield reference
    shipped = [(*one.values(), False) for one in (RECIPE, FASTER_RECIPE)]
    for *values, reuse in dict.fromkeys(shipped + RECIPES):
        options = dict(zip(RECIPE, values, strict=True))
        drawn = sampler.reusing(**options) if reuse else sampler.draw(count, args.form, **options)
        yield row(gate, options, gate.scores(drawn), reuse=reuse)

    lowest = forms(sampler.model)[-1]  # it is also judged on whole sets
    for form in dict.fromkeys(["fp32", "fp16", "bf16", *forms(sampler.model)]):
        scores = same_picture_scores(sampler, SAME_PICTURES, dit=form)
        if form == lowest:
            scores |= gate.scores(sampler.draw(count, form, **RECIPE))
        yield row(gate, RECIPE, scores, dit=form)
    faster = gate.scores(sampler.draw(count, lowest, **FASTER_RECIPE))
    yield row(gate, FASTER_RECIPE, faster, dit=lowest)
    sampler.vae = ditlab.load_vae()
    for form in forms(sampler.vae):
        yield row(gate, RECIPE, same_picture_scores(sampler, SAME_PICTURES, vae=form), vae=form)


def faults_of_precisions(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that fail a score which their recipe alone passes."""
    recipe = ["sampler", "steps", "low", "high", "reuse"]
    alone = table.query("dit == '' and vae == ''")[[*recipe, "fails"]]
    both = table.merge(alone, on=recipe, suffixes=("", "_alone"))
    return both[[bool({*r.fails.split()} - {*r.fails_alone.split()}) for r in both.itertuples()]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mini", help="or ImageNet weights, as load_dit takes")
    parser.add_argument("--vae", help="for whole sets: by default tiny for the mini, or else ema")
    parser.add_argument("--form", default="", help="a precision in which to draw whole sets")
    parser.add_argument("--samples", type=int, default=480, help="in each set")
    parser.add_argument("--seed", type=int, default=0, help="it and the next two are used")
    parser.add_argument("--reference-steps", type=int, default=250, help="fewer, for a trial")
    parser.add_argument("--csv", type=Path, help="where to save the table")
    args = parser.parse_args()
    if args.samples < 2:
        parser.error("--samples must be at least 2")

    torch.set_grad_enabled(False)
    rows = []
    for row in judge(args):
        rows.append(row)
        cells = (f"{k} {v:.4g}" if type(v) is float else f"{k} {v}" for k, v in row.items() if v)
        print(*cells, sep=", ", flush=True)
    table, path = pd.DataFrame(rows), args.csv or ditlab.output_path("fast_quality.csv")
    table[[*table.columns.drop("fails"), "fails"]].to_csv(path, index=False, float_format="%.4g")
    print(f"The table: {path}")
    if len(failed := faults_of_precisions(table)):
        sys.exit(f"These precisions fail:\n{failed.to_string(index=False)}")


if __name__ == "__main__":
    main()
