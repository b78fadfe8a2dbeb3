"""Train the mini DiT and write data/mini_dit/model.safetensors. Run it again to resume.

    python scripts/train_mini_dit.py [--work FOLDER] [--out FILE]

It computes in bfloat16 and compiles the blocks, so it wants a recent CPU or a GPU, and a C++
compiler.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import ditlab
from ditlab import training
from ditlab._paths import atomic, cache_path
from ditlab._weights import FORMAT_KEY, FORMAT_VERSION
from ditlab.training._emoji import CLASS_NAMES, MINI_PER_CLASS, draw

NUM_HEADS = 4
RECIPE = training.Recipe(steps=5500, batch_size=64, warmup_steps=100, ema_decay=0.995)


def training_latents(path: Path) -> torch.Tensor:
    if not path.exists():
        pictures = [draw(name, i) for name in CLASS_NAMES for i in range(MINI_PER_CLASS)]
        latents = ditlab.encode(ditlab.load_vae("ema", dtype=torch.bfloat16), pictures)
        with atomic(path) as draft:
            save_file({"latents": latents}, draft)
    return load_file(path)["latents"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=cache_path("mini_dit"))
    parser.add_argument("--out", type=Path, default=ditlab.data_path("mini_dit/model.safetensors"))
    args = parser.parse_args()

    trained = training.train(
        training.new_dit(CLASS_NAMES, width=256, depth=6, num_heads=NUM_HEADS),
        training_latents(args.work / "latents.safetensors"),
        torch.arange(len(CLASS_NAMES)).repeat_interleave(MINI_PER_CLASS),
        RECIPE,
        checkpoint=args.work / "checkpoint.pt",
        bf16=True,
        compile_blocks=True,
    )
    weights = ditlab.official_state_dict(trained.model)
    # The position table stays exact, because the official code reads it from the file.
    weights = {key: value if key == "pos_embed" else value.half() for key, value in weights.items()}
    notes = {FORMAT_KEY: FORMAT_VERSION, "num_heads": NUM_HEADS, "class_names": CLASS_NAMES}
    with atomic(args.out) as draft:
        save_file(weights, draft, {"format": "pt", "ditlab": json.dumps(notes)})


if __name__ == "__main__":
    main()
