import numpy as np
import pytest
import torch
from PIL import Image

import ditlab
from ditlab.datasets.emoji import draw
from support import random_vae


def test_the_real_vae_gives_a_picture_back(vae):
    picture = draw("fox", 1)
    latents = ditlab.encode(vae, [picture])
    assert latents.shape == (1, 4, 16, 16)
    assert 0.5 < latents.std() < 1.5
    [again] = ditlab.decode(vae, latents)
    assert np.abs(np.asarray(again, float) - np.asarray(picture, float)).mean() < 5


def test_decode_takes_a_bounded_batch_and_keeps_the_order():
    vae, calls = random_vae(), []
    vae.decoder.register_forward_hook(
        lambda _, __, out: calls.append((len(out), out.requires_grad))
    )
    latents = torch.randn(41, 4, 16, 16, requires_grad=True)
    pictures = ditlab.decode(vae, latents)
    assert len(pictures) == 41
    assert set(calls) == {(4, False), (1, False)}
    [alone] = ditlab.decode(vae, latents[22])
    assert np.abs(np.asarray(alone, int) - np.asarray(pictures[22], int)).max() <= 1
    assert ditlab.decode(vae, latents[:0]) == []


@pytest.mark.parametrize("options", [{"safe_serialization": False}, {"variant": "fp16"}], ids=str)
def test_a_pipelines_vae_in_another_precision(tmp_path, options):
    random_vae().save_pretrained(tmp_path / "vae", **options)
    vae = ditlab.load_vae(tmp_path, dtype=torch.bfloat16)
    assert vae.dtype == torch.bfloat16
    assert ditlab.decode(vae, torch.randn(1, 4, 2, 3))[0].size == (24, 16)


def test_nan_is_an_error_and_not_a_black_picture():
    vae = random_vae()
    with pytest.raises(ValueError, match="latents hold NaN"):
        ditlab.decode(vae, torch.full((1, 4, 2, 2), float("nan")))
    vae.decoder.conv_out.bias.data[0] = float("inf")
    with pytest.raises(ValueError, match="output turned to NaN"):
        ditlab.decode(vae, torch.zeros(1, 4, 2, 2))


def test_wrong_shapes():
    with pytest.raises(ValueError, match=r"\(n, 4, h, w\)"):
        ditlab.decode(random_vae(), torch.zeros(1, 8, 2, 2))
    for pictures in ([], [Image.new("L", (8, 8))], [Image.new("RGB", (9, 8))]):
        with pytest.raises(ValueError, match="RGB pictures of one size"):
            ditlab.encode(random_vae(), pictures)
