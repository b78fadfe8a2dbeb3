"""Train the mini Flux and its CLIP encoder, and write data/mini_flux. Run it again to resume.

    python scripts/train_mini_flux.py [--work FOLDER] [--out FOLDER]

It computes in bfloat16 and compiles the blocks, so it wants a recent CPU and a C++ compiler.
"""

import argparse
import copy
import random
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from flux_data import CORE, Data, choose_scene, clip_tokenizer, load_data, stretch, token_ids
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

import ditlab
from ditlab._paths import atomic, cache_path
from ditlab._progress import progress_bar
from ditlab.flux import Settings
from ditlab.flux._pipeline import SETTINGS_KEY
from ditlab.training import Recipe
from ditlab.training._scenes import known_words


class Lesson(NamedTuple):
    """What one step trains on, and how hard."""

    rate: float
    share_large: float  # of canvases: small ones teach the subjects, large ones where the middle is
    share_noisy: float  # of samples at the high noise that settles subject and layout
    guidance_marks: tuple[float, float]  # see choose_scene


BROAD = Recipe(steps=6000, learning_rate=3e-3, warmup_steps=100, ema_decay=0.995)
SHARP = Recipe(steps=2000, learning_rate=2e-3, warmup_steps=30)
STEPS = BROAD.steps + SHARP.steps
TOKENS_PER_BATCH = 1536  # a step has two batches, each of one shape
SMALL_SHAPES = [(r, c) for r in range(8, 12) for c in range(8, 12)]
LARGE_SHAPES = [(r, c) for r in range(8, 28) for c in range(8, 28) if 121 < r * c <= 264]
# Guidance is embedded as sines of 1000 times its value. Only the slow ones say anything smooth.
SLOW_WAVES = (torch.arange(256) % 128 >= 86).float()


def lesson_at(step: int) -> Lesson:
    """First all poses alike; then mostly the upright ones, which the default guidance asks for."""
    if step < BROAD.steps:
        return Lesson(BROAD.rate(step), 0.15 if step < BROAD.steps / 5 else 0.7, 0.35, (3, 8))
    return Lesson(SHARP.rate(step - BROAD.steps), 0.55, 0.2, (2, 3.2))


def new_models(tokenizer: CLIPTokenizer) -> torch.nn.ModuleDict:
    torch.manual_seed(0)
    flux = FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=3,
        num_attention_heads=4,
        attention_head_dim=48,
        axes_dims_rope=(4, 22, 22),
        joint_attention_dim=512,
        pooled_projection_dim=96,
        guidance_embeds=True,
    )
    with torch.no_grad():
        for name, parameter in flux.named_parameters():
            if ".linear." in name or name.startswith("proj_out"):  # blocks start as the identity
                parameter.zero_()
        flux.context_embedder.weight *= 4  # T5's states are small
    guidance = flux.time_text_embed.guidance_embedder.linear_1.weight
    guidance.data *= SLOW_WAVES
    guidance.register_hook(lambda gradient: gradient * SLOW_WAVES)
    clip = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=192,
        projection_dim=96,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=tokenizer.model_max_length,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return torch.nn.ModuleDict({"flux": flux, "clip": CLIPTextModel(clip)})


def flow_loss(
    models: Any,
    data: Data,
    clip_ids: torch.Tensor,
    lesson: Lesson,
    rng: random.Random,
) -> torch.Tensor:
    shape = rng.choice(LARGE_SHAPES if rng.random() < lesson.share_large else SMALL_SHAPES)
    rows, columns = shape
    count = round(TOKENS_PER_BATCH / (rows * columns))
    prompts = [0 if rng.random() < 0.02 else rng.randrange(len(data.prompts)) for _ in range(count)]
    guidance = [rng.uniform(0, 3) if rng.random() < 0.15 else rng.uniform(3, 8) for _ in prompts]
    scenes = [
        choose_scene(data.parts[p], g, lesson.guidance_marks, rng)
        for p, g in zip(prompts, guidance, strict=True)
    ]
    clean = stretch(data.latents[[data.scenes[scene] for scene in scenes]], rows, columns)
    clean = FluxPipeline._pack_latents(clean.contiguous(), count, 4, 2 * rows, 2 * columns)
    # Now and then one encoder gets the empty prompt, so that the model learns to read both.
    muted, prompt = torch.rand(count), torch.tensor(prompts)
    t = torch.where(
        torch.rand(count) < lesson.share_noisy,
        1 - 0.2 * torch.rand(count),
        (torch.randn(count) + 0.3).sigmoid(),
    )
    noise = torch.randn_like(clean)
    ids = FluxPipeline._prepare_latent_image_ids(1, rows, columns, "cpu", torch.float32)
    velocity = models["flux"](
        hidden_states=clean.lerp(noise, t[:, None, None]),
        encoder_hidden_states=data.t5_states[prompt * (muted > 0.08)].float(),
        pooled_projections=models["clip"](clip_ids[prompt * (muted < 0.92)]).pooler_output,
        timestep=t,
        guidance=torch.tensor(guidance),
        img_ids=ids,
        txt_ids=torch.zeros(clip_ids.shape[1], 3),
    ).sample
    off_centre = (ids[:, 1:] - (torch.tensor(shape) - 1) / 2).abs().amax(1)
    weight = torch.where(off_centre <= CORE / 4, 1.0, 0.3)  # the background is easy
    return (((velocity - (noise - clean)) ** 2).mean((0, 2)) * weight).sum() / weight.sum()


def train(models: Any, data: Data, clip_ids: torch.Tensor, path: Path) -> None:
    """Train, and leave the averaged weights in `models`."""
    ema = copy.deepcopy(models)
    matrices = {
        name: parameter
        for name, parameter in models.named_parameters()
        if "transformer_blocks" in name and ".linear." not in name and parameter.ndim == 2
    }
    others = [parameter for name, parameter in models.named_parameters() if name not in matrices]
    optimizers = [
        torch.optim.Muon(matrices.values(), weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0.0, fused=True),
    ]
    everything: list[Any] = [models, ema, *optimizers]
    losses: list[float] = []
    if path.exists():
        states, losses = torch.load(path)
        for part, state in zip(everything, states, strict=True):
            part.load_state_dict(state)
    for block in (*models["flux"].transformer_blocks, *models["flux"].single_transformer_blocks):
        block.forward = torch.autocast("cpu", torch.bfloat16)(block.forward)
        block.compile(
            dynamic=True, options={"cpp.use_decompose_tanh": True, "pattern_matcher": False}
        )
    # On CPUs, torch 2.12's fused attention has a slow bfloat16 backward pass.
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    with sdpa_kernel(SDPBackend.MATH), progress_bar("Flux", STEPS, True, len(losses)) as bar:
        for step in range(len(losses), STEPS):
            torch.manual_seed(step)
            rng = random.Random(step)
            lesson = lesson_at(step)
            models.zero_grad()
            total = 0.0
            for _ in range(2):
                loss = flow_loss(models, data, clip_ids, lesson, rng) / 2
                loss.backward()
                total += loss.item()
            torch.nn.utils.clip_grad_norm_(models.parameters(), 1.0, error_if_nonfinite=True)
            for optimizer, share in zip(optimizers, (1.0, 0.5), strict=True):
                optimizer.param_groups[0]["lr"] = share * lesson.rate
                optimizer.step()
            decay = min(BROAD.ema_decay, (step + 1) / (step + 10))
            for average, current in zip(ema.parameters(), models.parameters(), strict=True):
                average.data.lerp_(current.data, 1 - decay)
            losses.append(total)
            bar.set_postfix(loss=f"{sum(losses[-50:]) / len(losses[-50:]):.4f}", refresh=False)
            bar.update()
            if len(losses) % 100 == 0:
                with atomic(path) as draft:
                    torch.save([[part.state_dict() for part in everything], losses], draft)
    models.load_state_dict(ema.state_dict())


def save(models: Any, tokenizer: CLIPTokenizer, out: Path) -> None:
    models.half()
    settings = Settings(
        side=256,
        steps=20,
        guidance=3.5,
        text_tokens=tokenizer.model_max_length,
        words=known_words(),
        sides=(16 * min(map(min, SMALL_SHAPES)), 16 * max(map(max, LARGE_SHAPES))),
        most_tokens=max(rows * columns for rows, columns in LARGE_SHAPES),
    )
    models["flux"].register_to_config(**{SETTINGS_KEY: asdict(settings)})
    models["flux"].save_pretrained(out / "transformer")
    models["clip"].save_pretrained(out / "text_encoder")
    tokenizer.save_pretrained(out / "tokenizer")
    # FLUX.1-dev's schedule, with its token counts divided by 16.
    FlowMatchEulerDiscreteScheduler(
        shift=3.0, use_dynamic_shifting=True, base_image_seq_len=16, max_image_seq_len=256
    ).save_pretrained(out / "scheduler")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=cache_path("mini_flux"))
    parser.add_argument("--out", type=Path, default=ditlab.data_path("mini_flux"))
    args = parser.parse_args()

    data = load_data(args.work)
    if not (args.work / "tokenizer").exists():  # kept, since its training breaks ties at random
        clip_tokenizer().save_pretrained(args.work / "tokenizer")
    tokenizer = CLIPTokenizer.from_pretrained(args.work / "tokenizer")
    models = new_models(tokenizer)
    train(models, data, token_ids(tokenizer, data.prompts), args.work / "checkpoint.pt")
    save(models, tokenizer, args.out)


if __name__ == "__main__":
    main()
