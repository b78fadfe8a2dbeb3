"""What was released keeps working. The files in data/ that this reads are never written again."""

import json
import operator
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import ditlab
from released import describe
from support import DATA, ROOT

RELEASED = json.loads((DATA / "released_0.1.json").read_text(encoding="utf-8"))


def assert_takes_the_old_calls(old, new):
    positional = [one for one in old if one[1] == "POSITIONAL_OR_KEYWORD"]
    assert [one for one in new if one[1] == "POSITIONAL_OR_KEYWORD"][
        : len(positional)
    ] == positional
    assert not [one for one in old if one not in new], "dropped, or with another default"
    assert not [one for one in new if one not in old and one[2] is None], "new, and required"


@pytest.mark.parametrize("name", RELEASED["names"])
def test_each_name_keeps_its_parameters_and_defaults(name):
    if name.startswith("jaxport."):
        pytest.importorskip("torchax")
    if name.startswith("deploy."):
        pytest.importorskip("jax")
    old, new = RELEASED["names"][name], describe(operator.attrgetter(name)(ditlab))
    assert new.get("value") == old.get("value")
    assert_takes_the_old_calls(old.get("parameters", []), new.get("parameters", []))
    for member, parameters in old.get("members", {}).items():
        assert_takes_the_old_calls(parameters, new["members"][member])


def test_notebooks_make_targets_and_variables_stay():
    assert not [one for one in RELEASED["notebooks"] if not (ROOT / "notebooks" / one).is_file()]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    assert set(RELEASED["make"]) <= set(targets)
    sources = [*(ROOT / "helpers").rglob("*.py"), ROOT / "scripts" / "course.py"]
    code = "".join(file.read_text("utf-8") for file in sources)
    assert not [name for name in RELEASED["variables"] if f'"{name}"' not in code]


def test_the_minis_keep_their_classes_and_words(mini_flux):
    assert ditlab.class_names(ditlab.load_dit()) == RELEASED["classes"]
    assert set(RELEASED["words"]) <= set(ditlab.flux.settings_of(mini_flux).words)


def test_a_version_1_checkpoint_resumes_to_the_released_result(tmp_path):
    """checkpoint_v1.pt stopped at step 3 of 8. The other file is where release 0.1 took it."""
    path, steps = shutil.copy(DATA / "checkpoint_v1.pt", tmp_path), []
    sizes = {"width": 16, "depth": 2, "num_heads": 2, "latent_size": 4, "device": "cpu"}
    model = ditlab.training.new_dit(["low", "high"], **sizes)
    model.register_forward_hook(lambda *_: steps.append(1))
    labels = torch.tensor([0, 1] * 4)
    latents = (labels * 2.0 - 1).view(-1, 1, 1, 1).expand(-1, 4, 4, 4)
    recipe = ditlab.training.Recipe(steps=8, batch_size=4, warmup_steps=2)

    trained = ditlab.training.train(model, latents, labels, recipe, checkpoint=path)

    expected = load_file(DATA / "checkpoint_v1_resumed.safetensors")
    assert len(steps) == 5
    assert trained.losses == pytest.approx(expected.pop("losses").tolist(), rel=1e-3)
    for found in (trained.model, ditlab.load_dit(path)):
        # A step moves a weight by up to 3e-3. Muon rounds differently on CPUs with bfloat16.
        torch.testing.assert_close(ditlab.official_state_dict(found), expected, atol=5e-4, rtol=0)
