"""Time DiT-XL/2, with random weights, in each precision against stock diffusers.

All contenders take turns in one run. The long recipes are extrapolated from their first steps.
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from diffusers import DiTPipeline, DiTTransformer2DModel, DPMSolverMultistepScheduler
from machine import describe

import ditlab
from ditlab.fast import RECIPE, accelerate, forms, linear_layer
from ditlab.tenstorrent import on_meta

STEP_GFLOP = 474.5  # of a guided step at depth 28, as ditlab.tenstorrent.trace counts it
HEAD = 10  # steps of the official recipe that are really run


def random_xl(depth: int, device: torch.device) -> Any:
    """Weights of the size that keeps activations ordinary: zeros and denormals change speed."""
    model: Any = on_meta("dit", depth=depth)[0].to_empty(device=device)
    torch.manual_seed(0)
    for tensor in (*model.parameters(), model.pos_embed.pos_embed):
        tensor.data.normal_(std=0.02)
    return model


def stock(model: Any, dtype: torch.dtype) -> Any:
    """The same weights in diffusers' class, as its own constructor sets it up."""
    with torch.device("meta"):
        plain = DiTTransformer2DModel.from_config(model.config)
    weights = dict(model.named_parameters(remove_duplicate=False))
    plain.load_state_dict({k: v.detach().to(dtype) for k, v in weights.items()}, assign=True)
    plain.pos_embed.pos_embed = model.pos_embed.pos_embed
    return plain.eval()


def matmul_rates(kinds: list[str], device: torch.device) -> dict[str, float]:
    """Return each type's best rate, in GFLOP a second, on the MLP's matmul with warm weights."""
    weight, work = torch.randn(4608, 1152, device=device), {}
    for form in kinds:
        layer = linear_layer(form, weight, weight[:, 0])
        x = (100 * torch.rand(512, 1152, device=device)).to(layer.dtype)
        work[form] = functools.partial(layer.kernel, x)
    rates: dict[str, float] = {}
    for form, took in ditlab.measure_all(work, repeats=30).items():
        kind, rate = form.partition("-")[0], 2 * 512 * weight.numel() / min(took.runs_ms) / 1e6
        rates[kind] = max(rate, rates.get(kind, 0))
    return rates


def guided_step(model: Any) -> Callable[[], torch.Tensor]:
    x = torch.randn(2, 4, 32, 32, generator=torch.Generator().manual_seed(0))
    x, t, y = (
        one.to(model.device) for one in (x, torch.tensor([500] * 2), torch.tensor([1, 1000]))
    )
    return lambda: model(x.to(model.dtype), t, y).sample.float()


def compare_steps(
    models: dict[str, Any], exact: torch.Tensor, rates: dict[str, float], repeats: int
) -> None:
    times = ditlab.measure_all({k: guided_step(v) for k, v in models.items()}, repeats=repeats)
    best_stock = min(times[name].median_ms for name in ("stock fp32", "stock bf16"))
    gflop = STEP_GFLOP * models["stock fp32"].config.num_layers / 28
    print("\n| One guided step | Seconds | Spread | Against stock | Share of the matmul rate |")
    print("|---|---|---|---|---|")
    for name, took in times.items():
        seconds, rate = took.median_ms / 1000, rates[name.split()[1].partition("-")[0]]
        first = (took.warmup_ms[0] - took.median_ms) / 1000
        cells = f"{seconds:.3g} | {took.spread_ms / 1000:.2g} | {best_stock / took.median_ms:.2f}"
        print(f"| {name} | {cells} | {gflop / seconds / rate:.0%} of {rate:.0f} GFLOP/s |", end="")
        # Stock diffusers is off too, as notebook 02 shows.
        error = (took.result - exact).std() / exact.std()
        print(f"  (first call {first:+.0f} s; off by {error:.1%})", flush=True)


def compare_pictures(models: dict[str, Any], fast: Any, pipe_steps: int, repeats: int) -> None:
    vae, official = ditlab.load_vae(device=fast.device), models["stock fp32"]
    fast_vae, latent = accelerate(vae), torch.zeros(1, 4, 32, 32).normal_()
    half_vae = ditlab.load_vae(device=fast.device, dtype=torch.bfloat16)
    pipe = DiTPipeline(models["stock bf16"], half_vae, DPMSolverMultistepScheduler())
    pipe.set_progress_bar_config(disable=True)

    def ours() -> Any:
        # Random weights let latents grow, which costs no time; the VAE gets ordinary ones.
        latents = ditlab.sample_latents(fast, 1, **RECIPE, progress=False)
        return ditlab.decode(fast_vae, latents / latents.std(), progress=False)

    first = ditlab.measure(ours, warmup=0, repeats=1)
    work = {
        "fast": ours,
        "head": lambda: [*itertools.islice(ditlab.sample_steps(official, 1, progress=False), HEAD)],
        "pipe": lambda: pipe([1], num_inference_steps=pipe_steps),
        "stock": lambda: ditlab.decode(vae, latent, progress=False),
        "stock bf16": lambda: ditlab.decode(half_vae, latent, progress=False),
        "accelerated": lambda: ditlab.decode(fast_vae, latent, progress=False),
        "fast again": ours,
    }
    took = ditlab.measure_all(work, warmup=0, repeats=repeats)
    s = {name: one.median_ms / 1000 for name, one in took.items()}
    ours_s = (s["fast"] + s["fast again"]) / 2
    long = {
        f"official recipe, extrapolated from {HEAD} steps": s["head"] * 250 / HEAD + s["stock"],
        "DiTPipeline, bf16, 25 steps" + f", extrapolated from {pipe_steps}" * (pipe_steps != 25): (
            (s["pipe"] - s["stock bf16"]) * 25 / pipe_steps + s["stock bf16"]
        ),
    }
    print("\n| Label to picture | Seconds | Times the fast recipe's |\n|---|---|---|")
    for name, seconds in (long | {f"fast recipe, {fast.form}": ours_s}).items():
        print(f"| {name} | {seconds:.3g} | {seconds / ours_s:.1f} |")
    print(f"\nThe fast recipe's two turns: {s['fast']:.3g} and {s['fast again']:.3g} s.")
    print(f"Its first call, which compiles the unguided step: {first.median_ms / 1000:.0f} s.")
    print(
        "Decoding:", ", ".join(f"{k} {s[k]:.3g} s" for k in ("stock", "stock bf16", "accelerated"))
    )


def profile(model: Any) -> None:
    with torch.profiler.profile(acc_events=True) as profiler:
        guided_step(model)()
    events = sorted(profiler.key_averages(), key=lambda one: -one.self_cpu_time_total)
    total = sum(one.self_cpu_time_total for one in events)
    print(f"\nWhere the CPU's time goes in one {model.form} step:")
    for one in events[:5]:
        print(f"{one.self_cpu_time_total / total:5.0%} {one.key[:60]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=28, help="blocks; fewer, for a trial")
    parser.add_argument("--repeats", type=int, default=5, help="of the single steps")
    parser.add_argument("--picture-repeats", type=int, default=1, help="0 leaves pictures out")
    parser.add_argument("--pipeline-steps", type=int, default=25, help="the rest is extrapolated")
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    model = random_xl(args.depth, ditlab.pick_device())
    print(describe())
    fast = accelerate(model)
    models = {"stock fp32": stock(model, torch.float32), "stock bf16": stock(model, torch.bfloat16)}
    for form in forms(model):
        models[f"fast {form}"] = (
            fast if form == fast.form else accelerate(model, form, verbose=False)
        )
    rates = matmul_rates([*dict.fromkeys([*forms(model), "bf16"])], model.device)
    compare_steps(models, guided_step(model)(), rates, args.repeats)
    if model.device.type == "cpu":
        profile(fast)
    if args.picture_repeats:
        compare_pictures(models, fast, args.pipeline_steps, args.picture_repeats)


if __name__ == "__main__":
    main()
