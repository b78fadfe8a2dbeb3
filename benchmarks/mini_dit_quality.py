"""Score the mini DiT: are its samples recognised, how varied are they, and are they copies?"""

import argparse
from pathlib import Path

import numpy as np
import torch
from samples import latent_set, picture_set, training_set, weights_tag

import ditlab
from ditlab.quality import Judge, features, variety

# (guidance scale, DDPM steps). The first is the official recipe.
SETTINGS = [(4.0, 250), (1.0, 25), (4.0, 25)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-class", type=int, default=4)
    parser.add_argument("--bf16-vae", action="store_true", help="faster where the CPU has bfloat16")
    parser.add_argument("--picture", type=Path, help="where to save the nearest training pictures")
    args = parser.parse_args()

    model = ditlab.load_dit("mini")
    vae = ditlab.load_vae(dtype=torch.bfloat16 if args.bf16_vae else None)
    names = ditlab.class_names(model)
    labels = list(range(len(names))) * args.per_class
    known, known_labels, known_features = training_set()
    judge = Judge(known_features, known_labels)
    print("| Guidance | Steps | Named correctly | Variety |\n|---|---|---|---|")
    sets = {}
    for scale, steps in SETTINGS:
        latents = latent_set(model, labels, weights_tag(model), cfg_scale=scale, steps=steps)
        pictures = picture_set(vae, latents, str(vae.dtype))
        found = features(pictures)
        sets[scale, steps] = pictures, found
        correct = np.sum(judge(found) == labels)
        score = f"{correct} of {len(labels)} ({correct / len(labels):.1%})"
        print(f"| {scale:g} | {steps} | {score} | {variety(found, labels):.3f} |", flush=True)
    print(f"| training pictures | | | {variety(known_features, known_labels):.3f} |")

    pictures, found = sets[SETTINGS[0]]
    unit = torch.nn.functional.normalize
    nearest = (unit(found) @ unit(known_features).T).argmax(1).tolist()
    tiles, captions = [], []
    for row in (range(start, start + 8) for start in range(0, len(names), 8)):
        tiles += [pictures[i] for i in row] + [known[nearest[i]] for i in row]
        captions += [names[i] for i in row] + ["nearest in training"] * len(row)
    path = args.picture or ditlab.output_path("nearest.jpg")
    ditlab.make_grid(tiles, captions, columns=8).save(path, quality=88)
    print(f"Samples above their nearest training pictures: {path}")


if __name__ == "__main__":
    main()
