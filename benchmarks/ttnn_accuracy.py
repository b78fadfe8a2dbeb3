"""Compare the ttnn ports with torch in float32, wherever `open_session` runs them."""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import ditlab
from ditlab import tenstorrent, training

type Pair = tuple[torch.Tensor, torch.Tensor]  # from ttnn, and from torch


def pcc(a: torch.Tensor, b: torch.Tensor) -> float:
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).double())[0, 1].item()


def mini_dit() -> Any:
    return ditlab.load_dit("mini", device="cpu")


def dit_forward(session: Any, **precision: str) -> Pair:
    model = mini_dit()
    steps = [*ditlab.sample_steps(model, ["fox", "parrot"], sampler="ddim", steps=10)]
    latents = torch.stack([steps[1].latents[0], steps[6].latents[1]])
    timesteps = torch.tensor([steps[2].timestep, steps[7].timestep])
    inputs = latents, timesteps, torch.tensor(ditlab.class_ids(model, ["fox", "parrot"]))
    return tenstorrent.to_ttnn(model, session, **precision)(*inputs).sample, model(*inputs).sample


def dit_sample(session: Any, **precision: str) -> Pair:
    model = mini_dit()
    ported = tenstorrent.to_ttnn(model, session, **precision)
    recipe: dict[str, Any] = {"sampler": "dpm++", "steps": 8, "guidance_interval": (200, 800)}
    return ditlab.sample_latents(ported, "fox", **recipe), ditlab.sample_latents(
        model, "fox", **recipe
    )


def decoder(name: str) -> Callable[..., Pair]:
    def decode(session: Any, **precision: str) -> Pair:
        vae = ditlab.load_vae(name, device="cpu")
        latents = ditlab.sample_latents(mini_dit(), "fox", steps=10) / vae.config.scaling_factor
        ported = tenstorrent.to_ttnn(vae, session, **precision)
        return ported.decode(latents).sample, vae.decode(latents).sample

    return decode


def random_xl_block(batch: int = 1) -> tuple[Any, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return a block of DiT-XL/2's size with random weights; tokens, timesteps and labels."""
    torch.manual_seed(0)
    dit = training.new_dit(["any"], width=1152, num_heads=16, depth=1, device="cpu").eval()
    block = dit.transformer_blocks[0]
    for name, parameter in block.named_parameters():
        # Large weights make the attention sharp, so that a slightly wrong scale shows.
        parameter.data.normal_(std=0.05 if ".to_" in name else 0.01)
    rows = torch.arange(batch)
    return block, 0.1 * torch.randn(batch, 256, 1152), 10 + 800 * rows, rows % 2


def condition_of(block: Any, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return block.norm1.emb(t, y, hidden_dtype=torch.float32)[:, None]


def xl_block(session: Any, **precision: str) -> Pair:
    """What the block adds, since its input alone would give a flattering PCC."""
    block, x, t, y = random_xl_block()
    x = x.bfloat16().float()
    condition = session.ops.silu(session.put(condition_of(block, t, y)))
    found = tenstorrent.to_ttnn(block, session, **precision)(session.put(x), condition)
    return session.get(found) - x, block(x, timestep=t, class_labels=y) - x


def flux_forward(session: Any, **precision: str) -> Pair:
    """The sixth step of a real run, at 256 px."""
    pipe, calls = ditlab.load_flux("mini", vae="tiny", device="cpu"), []
    pipe.transformer.register_forward_pre_hook(
        lambda _, __, given: calls.append(given), with_kwargs=True
    )
    pipe("a big fox in a meadow", generator=torch.Generator().manual_seed(0), output_type="latent")
    ported = tenstorrent.to_ttnn(pipe.transformer, session, **precision)
    return ported(**calls[5])[0], pipe.transformer(**calls[5])[0]


# Name: what computes it, and the PCC that it must reach.
CASES: dict[str, tuple[Callable[..., Pair], float]] = {
    "dit-forward": (dit_forward, 0.9995),
    "dit-sample": (dit_sample, 0.99),
    "tiny-decoder": (decoder("tiny"), 0.995),
    "sd-decoder": (decoder("ema"), 0.99),
    "xl-block": (xl_block, 0.999),
    "flux-forward": (flux_forward, 0.997),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=[*CASES], help="by default, all")
    parser.add_argument("--weights", default="bfloat16")
    parser.add_argument("--fidelity", default="HiFi2")
    args, short = parser.parse_args(), []
    with tenstorrent.open_session() as session:
        print(session, f"with {args.weights} weights, at {args.fidelity}")
        for name in args.cases or CASES:
            (compute, goal), start = CASES[name], time.perf_counter()
            found, expected = compute(session, weights=args.weights, fidelity=args.fidelity)
            score, error = pcc(found, expected), (found - expected).norm() / expected.norm()
            print(
                f"{name:13} PCC {score:.6f} (goal {goal}), relative error {error:.4f}, "
                f"{time.perf_counter() - start:.0f} s",
                flush=True,
            )
            short += [] if score >= goal else [name]
    sys.exit(f"Below the goal: {', '.join(short)}" if short else 0)


if __name__ == "__main__":
    main()
