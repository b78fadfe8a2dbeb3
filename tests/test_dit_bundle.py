import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import ditlab
from support import DATA, assert_near, random_vae

pytest.importorskip("torchax", reason="needs the jax extra")
import ditlab.jaxport
from ditlab import deploy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mini():
    return ditlab.load_dit("mini", device="cpu"), ditlab.load_vae("tiny", device="cpu")


@pytest.fixture(scope="module")
def folder(mini, tmp_path_factory):
    return ditlab.jaxport.export_dit(*mini, tmp_path_factory.mktemp("a bundle"))


@pytest.fixture(scope="module")
def bundle(folder):
    return deploy.load(folder)


def gap(a, b):
    return np.abs(np.asarray(a, int) - np.asarray(b)).max()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"seed": [5, 2**40], "cfg_scale": 1},
        {"sampler": "dpm++", "guidance_interval": (200, 800), "guided_channels": 4},
        {"sampler": "dpm++", "steps": 16},
        {"sampler": "ddpm", "seed": 3},
        {"sampler": "ddpm", "seed": [3, 4]},
    ],
)
def test_it_draws_what_torch_draws(mini, bundle, options):
    options = {"steps": 6} | options
    latents = ditlab.sample_latents(mini[0], ["fox", 2], **{"sampler": "ddim"} | options)
    expected = ditlab.decode(mini[1], latents)
    assert max(map(gap, bundle(["fox", 2], **options), expected)) <= 1 < np.std(expected)


def test_a_picture_repeats_whatever_it_is_batched_with(bundle):
    assert bundle(["owl", "cat"], steps=3, seed=[1, 2])[1] == bundle("cat", steps=3, seed=2)[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": "foxx"}, "Did you mean 'fox'"),
        ({"labels": 24}, "from 0 to 23"),
        ({"seed": [1, 2]}, "one for each of 1"),
        ({"steps": 1}, "steps"),
        ({"sampler": "euler"}, "Unknown sampler"),
    ],
)
def test_bad_requests(bundle, options, message):
    with pytest.raises(ValueError, match=message):
        bundle(**{"labels": "fox"} | options)


def test_it_needs_no_torch(folder, bundle, tmp_path):
    program = f"""
import sys
sys.modules["torch"] = None
from ditlab import deploy
deploy.load({str(folder)!r})("fox", steps=3)[0].save("fox.png")
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert gap(Image.open(tmp_path / "fox.png"), bundle("fox", steps=3)[0]) <= 1


def test_it_replaces_a_version_1_bundle_and_takes_the_sd_kind_of_vae(tiny, tmp_path):
    folder, vae = shutil.copytree(DATA / "bundle_v1", tmp_path / "bundle"), random_vae()
    model = deploy.load(ditlab.jaxport.export_dit(tiny, vae, folder))
    assert not [*folder.glob("*tokenizer*"), *folder.glob("step*")]
    options = {"sampler": "ddim", "steps": 3}
    expected = ditlab.decode(vae, ditlab.sample_latents(tiny, 1, **options))
    assert gap(model(1, **options)[0], expected[0]) <= 1
    assert model.sizes == [expected[0].size]
    with pytest.raises(ValueError, match="holds a dit bundle"):
        deploy.Model(folder)


def test_version_2_still_draws_its_picture():
    (picture,) = deploy.load(DATA / "bundle_v2")(1, steps=3, seed=1)
    assert gap(picture, Image.open(DATA / "bundle_v2.png")) <= 1


def test_what_cannot_be_exported_writes_nothing(mini, dev, tmp_path):
    model, vae = mini
    for pair, message in [
        ((ditlab.fast.accelerate(model, "fp32", compile=False), vae), "before it is accelerated"),
        ((model, model), "as load_vae gives it"),
        ((vae, model), "Pass a DiT"),
        ((model, dev.vae), "4 channels"),
    ]:
        with pytest.raises(ValueError, match=message):
            ditlab.jaxport.export_dit(*pair, tmp_path / "new")
    assert not [*tmp_path.iterdir()]


def test_as_function_takes_a_method():
    vae, latents = random_vae(), torch.randn(1, 4, 2, 2)
    weights, decode = ditlab.jaxport.as_function(vae.decode)
    found = torch.from_numpy(np.array(decode(weights, latents.numpy())))
    assert_near(found, vae.decode(latents).sample.detach(), 1e-4)
    with pytest.raises(ValueError, match="module or one of its methods"):
        ditlab.jaxport.as_function(len)
