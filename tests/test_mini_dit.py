import pytest
import torch
from safetensors.torch import load_file
from samples import emoji_judge

import ditlab
from support import assert_near, tiny_weights

FILE = ditlab.data_path("mini_dit/model.safetensors")


def test_it_is_small_and_in_the_official_layout():
    assert FILE.stat().st_size <= 20e6
    in_two_blocks = {
        key for key in load_file(FILE) if not key.startswith("blocks.") or key < "blocks.2"
    }
    assert in_two_blocks == tiny_weights().keys()


@pytest.mark.minis
def test_a_judge_names_its_samples_through_the_tiny_vae():
    """Cheaper than the card's score, which takes the SD VAE, DINOv2 and 480 samples."""
    model = ditlab.load_dit()
    assert len(ditlab.class_names(model)) == 24
    labels, vae = list(range(24)) * 4, ditlab.load_vae("tiny")
    pictures = ditlab.decode(vae, ditlab.sample_latents(model, labels, steps=25))
    assert emoji_judge(vae, 20).accuracy(pictures, labels) >= 95


def test_it_gives_the_recorded_official_latents():
    recorded = load_file(ditlab.data_path("reference/mini_official.safetensors"))["latents"]
    labels = ["strawberry", "balloon", "volcano", "mushroom"]
    assert_near(
        ditlab.sample_latents(ditlab.load_dit(device="cpu"), labels, steps=50), recorded, 1e-3
    )
    assert torch.pdist(recorded.flatten(1)).min() > 1
