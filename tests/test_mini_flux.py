import pytest
import torch
from mini_flux_quality import judge

import ditlab
from ditlab.training._scenes import SETTINGS, WITHHELD, Scene, known_words
from support import seeded

QUICK = {"height": 128, "width": 128, "num_inference_steps": 8, "output_type": "latent"}


def test_it_is_small_and_its_card_lists_its_words(mini_flux):
    folder = ditlab.data_path("mini_flux")
    assert sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) <= 25e6
    assert ditlab.flux.settings_of(mini_flux).words == known_words()
    assert ", ".join(known_words()) in " ".join((folder / "README.md").read_text().split())


def test_it_draws_pairs_that_it_never_saw(mini_flux):
    scenes = [Scene(subject, setting, 112) for subject, setting in WITHHELD]
    prompts = [f"a big {scene.subject} {SETTINGS[scene.setting][0]}" for scene in scenes]
    pictures = mini_flux(prompts, height=128, width=160, generator=seeded()).images
    right = judge(pictures, scenes, [[128, 160]])
    assert (right.subject & right.setting).mean() >= 0.9


@pytest.mark.parametrize(
    "change",
    [{"prompt": "a frog at night"}, {"prompt_2": "a frog at night"}, {"guidance_scale": 0}],
)
def test_both_encoders_and_the_guidance_steer_it(mini_flux, change):
    call = {"prompt": "a fox in the snow", "prompt_2": "a fox in the snow", **QUICK}
    before, after = (mini_flux(**one, generator=seeded()).images for one in (call, call | change))
    assert torch.dist(before, after) > 0.1 * before.norm()
