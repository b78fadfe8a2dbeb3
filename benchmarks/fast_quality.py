"""The quality gate: judge samplers and number formats against the official recipe.

On the mini it takes about an hour of one core. With real weights and a GPU:

    python benchmarks/fast_quality.py --model xl-256 --samples 1000

It exits with an error if `ditlab.fast.RECIPE`, or a form that `accelerate` may pick, fails.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from gate import LEAST_PSNR, Gate, kid, psnr
from judge import features, fit_classifier, network
from machine import describe
from samples import latent_set, picture_set, training_set, weights_tag

import ditlab
from ditlab._hardware import has_onednn
from ditlab.fast import RECIPE, _choose, _decoder, _dit, _products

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


def namer(model: Any, source: str) -> Callable[[torch.Tensor], np.ndarray]:
    """Return what turns the judge's features into class numbers."""
    if source == "mini":
        _, labels, known = training_set()
        classifier = fit_classifier(known, labels)
        return lambda found: classifier.predict(found.numpy())
    if model.config.num_embeds_ada_norm != 1000:
        sys.exit("The judge knows only the mini's classes and ImageNet's. Pass mini or xl-256.")
    return lambda found: network().get_classifier()(found).argmax(1).numpy()


def code_tag() -> str:
    """What a form's samples depend on besides the weights, so that none is taken stale."""
    sources = (Path(str(module.__file__)).read_text() for module in (_decoder, _dit, _products))
    return "".join(sources) + describe()


def judge(source: str, samples: int) -> Iterator[dict[str, Any]]:
    model, vae = ditlab.load_dit(source), ditlab.load_vae()
    name, tag, classes = namer(model, source), weights_tag(model), model.config.num_embeds_ada_norm
    labels = [i * max(1, classes // samples) % classes for i in range(samples)]
    on_cpu = model.device.type == "cpu"
    # Within 1e-4 of the stock decoder, as its own row below confirms, and it saves half the time.
    decoder = _decoder.convert(vae, "fp32-winograd" if on_cpu else "fp32")

    def draw(form: str = "", *, count: int = samples, **options: Any) -> list[Any]:
        used = _dit.FastDiT(model, form) if form else model
        latents = latent_set(used, labels[:count], tag + (form and form + code_tag()), **options)
        return picture_set(decoder, latents, "exact")

    def accuracy(found: torch.Tensor) -> float:
        return 100 * float(np.mean(name(found) == labels))

    first, second = (features(draw(seed=seed)) for seed in (0, 1))
    gate = Gate.of(first, second, (accuracy(first) + accuracy(second)) / 2)
    print(
        f"{samples} samples a set. The official sets score {accuracy(first):.1f}% and "
        f"{accuracy(second):.1f}%. To pass: accuracy of {gate.least_accuracy:.1f}% or more, KID of "
        f"{gate.most_kid:.3g} or less, PSNR of {LEAST_PSNR:g} dB or more."
    )

    def scores(found: torch.Tensor) -> dict[str, float]:
        return {"accuracy": accuracy(found), "kid": kid(found, gate.reference)}

    def row(
        options: Any, results: dict[str, float], dit: str = "", vae: str = ""
    ) -> dict[str, Any]:
        low, high = options.get("guidance_interval") or (0, 999)
        recipe = {
            "sampler": options["sampler"],
            "steps": options["steps"],
            "low": low,
            "high": high,
        }
        verdict = {"fails": " ".join(gate.faults(results))}
        return {**recipe, "dit": dit, "vae": vae, **results, **verdict}

    yield row({"sampler": "ddpm", "steps": 250}, scores(second))
    recipes = [dict(zip(RECIPE, one, strict=True)) for one in RECIPES]
    for options in recipes + [RECIPE] * (RECIPE not in recipes):
        yield row(options, scores(features(draw(**options, seed=1))))

    # A form should keep the same picture. The least exact one is also judged as a whole set.
    few = {**RECIPE, "seed": 1, "count": SAME_PICTURES}
    runs_here = _choose.DIT_FORMS if on_cpu and has_onednn() else (*_products.DTYPES,)
    exact = draw(**few)
    for form in runs_here:
        results = {"psnr": psnr(draw(form, **few), exact)}
        if form == runs_here[-1]:
            results |= scores(features(draw(form, **RECIPE, seed=1)))
        yield row(RECIPE, results, dit=form)
    latents = latent_set(model, labels[:SAME_PICTURES], tag, **RECIPE, seed=1)
    stock = picture_set(vae, latents, str(vae.dtype))
    for form in _choose.VAE_FORMS:
        pictures = picture_set(_decoder.convert(vae, form), latents, form + code_tag())
        yield row(RECIPE, {"psnr": psnr(pictures, stock)}, vae=form)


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
