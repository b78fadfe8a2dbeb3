import numpy as np
import pytest
import torch
from mini_flux_quality import judge

import ditlab
from ditlab.datasets.scenes import SETTINGS, WITHHELD, Scene, known_words, paint
from support import seeded

QUICK = {"height": 128, "width": 128, "num_inference_steps": 8, "output_type": "latent"}


def test_it_is_small_and_its_card_lists_its_words(mini_flux):
    folder = ditlab.data_path("mini_flux")
    assert sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) <= 25e6
    assert ditlab.flux.settings_of(mini_flux).words == known_words()
    assert ", ".join(known_words()) in " ".join((folder / "README.md").read_text().split())


def setting_of(picture):
    """By the margins' colours. The judge is misled where a subject fills most of the picture."""

    def gap(setting):
        painted = paint(Scene("fox", setting, 112), picture.height, picture.width)
        return np.abs(np.asarray(picture, int) - np.asarray(painted))[:, np.r_[:12, -12:0]].mean()

    return min(SETTINGS, key=gap)


@pytest.mark.minis
def test_it_draws_pairs_that_it_never_saw(mini_flux):
    scenes = [Scene(subject, setting, 112) for subject, setting in WITHHELD]
    prompts = [f"a big {scene.subject} {SETTINGS[scene.setting][0]}" for scene in scenes]
    pictures = mini_flux(prompts, height=128, width=160, generator=seeded()).images
    right = judge(pictures, scenes, [[128, 160]])
    in_place = [setting_of(one) == s.setting for one, s in zip(pictures, scenes, strict=True)]
    assert (right.subject & np.array(in_place)).mean() >= 0.9


@pytest.mark.parametrize("encoder", ["prompt", "prompt_2"])
def test_each_encoder_alone_steers_it(mini_flux, encoder):
    def draw(**call):
        return mini_flux(**call, **QUICK, generator=seeded()).images

    prompts, muted = ["a big fox in the snow", "a big frog at night"], ["", ""]
    both = draw(prompt=prompts)
    alone = draw(**{"prompt": muted, "prompt_2": muted, encoder: prompts})
    distances = torch.cdist(alone.flatten(1), both.flatten(1))
    assert (distances.diag() < distances.fliplr().diag() / 2).all()


def test_guidance_steers_it(mini_flux):
    before, after = (
        mini_flux("a fox in the snow", guidance_scale=scale, **QUICK, generator=seeded()).images
        for scale in (3.5, 0)
    )
    assert torch.dist(before, after) > 0.1 * before.norm()
