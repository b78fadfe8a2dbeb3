import numpy as np
import pytest
import torch
from PIL import Image

import ditlab
from support import assert_near, seeded

SAMPLERS = ["ddpm", "ddim", "dpm++"]


@pytest.fixture
def start(tiny):
    return torch.randn(2, 4, *[tiny.config.sample_size] * 2, generator=seeded(9))


def left_half(start):
    mask = torch.zeros(start.shape[-2:])
    mask[:, : len(mask) // 2] = 1
    return mask


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_strength_runs_from_the_start_to_a_new_picture(tiny, start, sampler):
    def edit(**options):
        return ditlab.sample_latents(tiny, [1, 2], sampler=sampler, steps=10, **options)

    assert torch.equal(edit(start=start, strength=0), start)
    assert torch.equal(edit(start=start, strength=1), edit())
    moved = [(edit(start=start, strength=s) - start).norm() for s in (0.1, 0.3, 0.6)]
    assert 0 < moved[0] < moved[1] < moved[2]
    assert len([*ditlab.sample_steps(tiny, [1, 2], sampler=sampler, steps=10, start=start)]) == 6


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("strength", [0.6, 1])
def test_outside_the_mask_the_start_comes_back_exactly(tiny, start, sampler, strength):
    mask = left_half(start)
    options = {"sampler": sampler, "steps": 5, "start": start, "strength": strength}
    result = ditlab.sample_latents(tiny, [1, 2], mask=mask, **options)
    assert torch.equal(result[..., mask == 0], start[..., mask == 0])
    assert (result != start)[..., mask == 1].all()
    drawn = Image.fromarray(mask.bool().numpy()).resize((8 * len(mask),) * 2)
    for same in (drawn, drawn.convert("RGBA"), drawn.convert("P"), np.asarray(drawn)):
        assert torch.equal(ditlab.sample_latents(tiny, [1, 2], mask=same, **options), result)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_picture_can_have_its_own_seed(tiny, sampler):
    options = {"sampler": sampler, "steps": 3, "cfg_scale": 1.5}
    both = ditlab.sample_latents(tiny, [1, 2], seed=[7, 8], **options)
    alone = ditlab.sample_latents(tiny, 2, seed=8, **options)
    assert_near(both[1:], alone, 1e-4 * alone.abs().max().item())


def test_bad_edits(tiny, start):
    mask = left_half(start)
    for options, message in [
        ({"start": start, "strength": 60}, "strength"),
        ({"strength": 0.5}, "need start"),
        ({"mask": mask}, "need start"),
        ({"start": Image.new("RGB", (8, 8))}, "ditlab.encode"),
        ({"start": start[..., :3]}, "must have the shape"),
        ({"start": start * torch.nan}, "NaN"),
        ({"start": start, "mask": mask[:3]}, "like the latents"),
        ({"start": start, "mask": 300 * mask}, "from 0 to 255"),
        ({"start": start, "mask": "mask.png"}, "PIL image"),
        ({"start": start, "mask": Image.new("RGBA", mask.shape)}, "transparent"),
        ({"seed": [1]}, "one for each"),
    ]:
        with pytest.raises(ValueError, match=message):
            ditlab.sample_latents(tiny, [1, 2], steps=2, **options)
