"""The scores, the quality gate's rules, and that what ships has passed them."""

import numpy as np
import pandas as pd
import pytest
import torch
from fast_quality import Sampler, faults_of_precisions, same_picture_scores
from PIL import Image, ImageFilter

import ditlab
from ditlab.common import _kernels
from ditlab.datasets import emoji
from ditlab.fast import FASTER_RECIPE, RECIPE, _choose, _decoder
from ditlab.quality import Gate, Judge, kid, psnr, variety
from support import seeded

LABELS = list(range(8)) * 12


def feature_set(seed, shift=0.0):
    classes = torch.randn(8, 32, generator=seeded(99)).repeat(12, 1)
    return classes + 0.5 * torch.randn(96, 32, generator=seeded(seed)) + shift


def painted(indices, names=("fox", "owl")):
    return [emoji.draw(name, index).resize((64, 64)) for index in indices for name in names]


@pytest.fixture(scope="module")
def gate():
    return Gate(feature_set(0), feature_set(1), LABELS, Judge(feature_set(50), LABELS))


@pytest.mark.parametrize("count", [5, 7])
def test_kid_against_its_definition(count):
    x, y = feature_set(0)[:5], feature_set(1)[:count]

    def mean(one, other):
        pairs = [(i, j) for i in range(len(one)) for j in range(len(other))]
        pairs = [(i, j) for i, j in pairs if i != j or len(one) != len(other)]
        return np.mean([(one[i] @ other[j] / 32 + 1).item() ** 3 for i, j in pairs])

    assert kid(x, y) == pytest.approx(mean(x, x) + mean(y, y) - 2 * mean(x, y), abs=1e-5)


def test_kid_of_pictures_notices_blur_and_other_subjects():
    references, others = painted(range(16)), painted(range(16, 28))
    state, same = torch.get_rng_state(), kid(others, references)
    assert type(same) is float and torch.equal(state, torch.get_rng_state())
    blurred = [one.filter(ImageFilter.GaussianBlur(2)) for one in others]
    assert kid(blurred, references) > 5 * abs(same)
    assert kid(painted(range(12), ("car", "pizza")), references) > 5 * abs(same)
    assert kid([one.convert("RGBA") for one in others], iter(references)) == pytest.approx(same)
    assert kid(references, references) == pytest.approx(0, abs=1e-6)


def test_a_judge_names_unseen_pictures():
    judge = Judge(painted(range(12)), ["fox", "owl"] * 12)
    assert judge.accuracy(painted(range(12, 17)), ["fox", "owl"] * 5) == 100
    assert variety(painted([0, 0]), [0, 1] * 2) < 1e-6 < variety(painted([0, 1]), [0, 1] * 2)


def test_bad_input():
    two = painted([0])
    for call, message in [
        (lambda: kid([], two), "PIL images"),
        (lambda: kid(two[0], two), "PIL images"),
        (lambda: kid(torch.zeros(2, 4, 8, 8), two), "ditlab.decode"),
        (lambda: kid(two[:1], two), "at least two"),
        (lambda: psnr(two, two[:1]), "equal counts"),
        (lambda: Judge().accuracy(two, [1]), "2 pictures but 1 labels"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_gate_admits_the_same_distribution_and_rejects_another(gate):
    def passes(shift):
        return sum(not gate.faults(gate.scores(feature_set(seed, shift))) for seed in range(2, 22))

    assert passes(0) >= 15
    assert passes(0.3) == 0
    assert gate.faults({"accuracy": 98, "psnr": 30}) == []
    assert gate.faults({"accuracy": 97.9, "psnr": 29.9}) == ["accuracy", "psnr"]
    assert gate.faults({"kid": float("nan")}) == ["kid"]


def test_psnr():
    dark, light = ([Image.new("RGB", (4, 4), (level,) * 3)] for level in (0, 51))
    assert psnr(dark, light) == pytest.approx(20 * np.log10(5))
    assert psnr(dark, dark) == np.inf


@pytest.mark.slow
@pytest.mark.parametrize("form", [{"dit": "fp32"}, {"vae": "fp32-winograd"}], ids=str)
def test_the_gate_fails_a_broken_kernel(gate, tmp_path, monkeypatch, form):
    vae = ditlab.load_vae("tiny" if "dit" in form else "ema", device="cpu")
    sampler = Sampler(ditlab.load_dit(device="cpu"), vae, [7])

    def faults(cache):
        monkeypatch.setenv("DITLAB_CACHE", str(tmp_path / cache))
        return gate.faults(same_picture_scores(sampler, 1, **form))

    assert faults("whole") == []
    if "dit" in form:  # a matmul that forgets its bias
        monkeypatch.setattr(_kernels.Plain, "kernel", lambda layer, x: x @ layer.weight.T)
    else:  # a transform with its rows swapped
        monkeypatch.setattr(_decoder, "_FOR_OUTPUT", _decoder._FOR_OUTPUT[::-1])
    assert faults("broken") == ["psnr"]


def test_the_recorded_gate_says_what_the_docs_say():
    table = pd.read_csv(ditlab.data_path("reference/fast_quality.csv")).fillna("")
    assert table.query("steps == 2").fails.tolist() == ["accuracy kid"]
    by_recipe = table[~table.reuse].set_index(["sampler", "steps", "low", "high"]).sort_index()
    for one in (RECIPE, FASTER_RECIPE):
        rows = by_recipe.loc[one["sampler"], one["steps"], *one["guidance_interval"]]
        whole_sets = rows.query("accuracy != ''")
        assert whole_sets.dit.tolist() == ["", "int8"] and set(whole_sets.fails) == {"kid"}
    # Packed and VAE kernels in bfloat16 need a CPU that has it. test_fast.py checks them there.
    assert set(table.dit) >= set(_choose.DIT_FORMS) - {"bf16-packed"}
    assert set(table.vae) >= set(_choose.VAE_FORMS) - {"bf16"}
    assert faults_of_precisions(table).empty
    table.loc[table.dit == "fp16", "fails"] = "psnr"
    assert faults_of_precisions(table).dit.tolist() == ["fp16"]
