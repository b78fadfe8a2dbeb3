import io

import diffusers
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import ditlab
from ditlab.datasets.scenes import Scene, paint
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


@pytest.fixture(scope="module")
def pipe():
    return ditlab.load_flux(vae="tiny", device="cpu")


FOX = paint(Scene("fox", "meadow", 112), 128, 160)
CALL = {"num_inference_steps": 6, "strength": 0.95}


def distance(picture, subject):
    wanted = paint(Scene(subject, "meadow", 112), 128, 160)
    return np.abs(np.asarray(picture, float) - np.asarray(wanted)).mean()


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_flux_redraws_a_picture_with_the_minis_defaults(pipe):
    edit, prompt = ditlab.flux.img2img(pipe), "a big panda in a meadow"
    assert isinstance(edit, diffusers.FluxImg2ImgPipeline)
    (panda,) = edit(prompt, image=FOX, **CALL | {"strength": 1}, generator=seeded()).images
    (fox,) = edit(prompt, image=FOX, **CALL | {"strength": 0.2}, generator=seeded()).images
    assert distance(panda, "panda") < distance(panda, "fox")
    assert distance(fox, "fox") < distance(fox, "panda")

    tags, saved = Image.Exif(), io.BytesIO()
    tags[ExifTags.Base.Orientation] = 6
    FOX.convert("RGBA").transpose(Image.Transpose.ROTATE_90).save(saved, "png", exif=tags)
    again = edit(prompt, image=Image.open(saved), **CALL | {"strength": 0.2}, generator=seeded())
    assert again.images == [fox]


@pytest.mark.slow
def test_flux_repaints_inside_the_mask(pipe):
    mask = Image.new("L", FOX.size)
    mask.paste(255, (80, 0, 160, 128))
    (result,) = ditlab.flux.inpaint(pipe)(
        "a big panda in a meadow", image=FOX, mask_image=mask, **CALL, generator=seeded()
    ).images
    change = np.abs(np.asarray(result, float) - np.asarray(FOX))
    assert 2 * change[:, :72].mean() < change[:, 88:].mean()


@pytest.mark.slow
def test_stock_from_pipe_draws_the_mini_and_not_mush(pipe):
    stock = diffusers.FluxImg2ImgPipeline.from_pipe(pipe, vae=pipe.vae)
    call = CALL | {"image": FOX, "height": 128, "width": 160, "guidance_scale": 3.5}
    ours = ditlab.flux.img2img(pipe)("a big panda in a meadow", **call, generator=seeded())
    with pytest.warns(UserWarning, match="reads 20 text tokens"):
        theirs = stock("a big panda in a meadow", **call, generator=seeded())
    assert np.abs(np.asarray(ours.images[0], int) - np.asarray(theirs.images[0])).max() <= 1


def test_bad_flux_edits(pipe):
    mask = Image.new("L", FOX.size, 255)
    for options, message in [
        ({"image": "fox.png"}, "PIL.Image.open"),
        ({"strength": 0}, "above 0"),
        ({"strength": 1.5}, "strength"),
        ({"mask_image": None}, "mask_image"),
        ({"mask_image": mask.resize((64, 128))}, "copy of the picture"),
        ({"height": 130, "width": 160}, "16"),
    ]:
        with pytest.raises(ValueError, match=message):
            ditlab.flux.inpaint(pipe)("a fox", **{"image": FOX, "mask_image": mask} | options)
