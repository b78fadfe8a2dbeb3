"""Every cell under DITLAB_PROFILE=full, against a stand-in Hub. `make test-full` runs this.

It shows that the cells run at DiT-XL/2's size and with Flux's structure, and that their identities
hold. The weights are random, so it shows nothing about pictures.
"""

import os
import shutil
from importlib.util import find_spec

import pytest
from PIL import Image

from brief_runs import FEWER, brief, kernel
from stand_in_hub import serving
from stand_in_models import publish

NEEDS = dict.fromkeys(["05", "06", "11", "16"], "ttnn") | dict.fromkeys(
    ["08", "09", "10", "12"], "torchax"
)
# Run after the last cell: that it really was the large model, or the small Flux from the Hub.
AFTERWARDS = {
    **dict.fromkeys(["01", "04", "05", "06", "11", "12"], "assert model.num_parameters() > 674e6"),
    "02": "assert model.num_parameters() > 674e6",
    "13": "assert reference.num_parameters() > 674e6 and sizes.in_channels == 64",
    "14": "assert shown.vae.config.latent_channels == 16",
    "15": "assert loaded.num_parameters() > 7e6",
    "16": "assert unet.num_parameters() > 35e6",  # the same under both profiles
    "03": "assert start.num_parameters() > 7e6",
    **dict.fromkeys(["07", "08", "09", "10"], "assert pipe.vae.config.latent_channels == 16"),
}
AFTERWARDS["05"] += "; assert traced.shape == (2, 3, 256, 256) and 'Decoder' in svg"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    publish(folder / "hub", real_size=True)
    with serving(folder / "hub") as server:
        yield server
    shutil.rmtree(folder)  # 7 GB


@pytest.mark.parametrize("prefix", FEWER)
def test_the_brief_runs_still_fit_the_notebooks(prefix):
    assert brief(prefix)


@pytest.mark.full
@pytest.mark.parametrize("prefix", FEWER)
def test_every_cell_runs(hub, tmp_path, prefix):
    if prefix in NEEDS and not find_spec(NEEDS[prefix]):
        pytest.skip(f"{NEEDS[prefix]} is not installed")
    with kernel(hub, tmp_path, DITLAB_DEVICE="cpu") as run:
        printed = "".join(map(run, brief(prefix)))
        print(printed)
        if "NO CLONE" in printed and not os.environ.get("DITLAB_DIT_REPO"):
            pytest.skip("without the official code it ran the mini: set DITLAB_DIT_REPO")
        run(AFTERWARDS[prefix])
    assert not [path for path in hub.requests if path.endswith("flux1-dev.safetensors")]
    if prefix == "01":
        assert Image.open(tmp_path / "sample.png").size == (2 * 256 + 6, 256 + 4)
