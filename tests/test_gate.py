"""The quality gate's rules, and that what ships has passed them."""

import numpy as np
import pandas as pd
import pytest
import torch
from gate import Gate, kid, psnr
from PIL import Image

import ditlab
from ditlab.fast import RECIPE, _choose
from support import seeded


def feature_set(seed, shift=0.0):
    classes = torch.randn(8, 32, generator=seeded(99)).repeat(12, 1)
    return classes + 0.5 * torch.randn(96, 32, generator=seeded(seed)) + shift


def test_kid_against_its_definition():
    x, y = feature_set(0)[:5], feature_set(1)[:5]

    def k(a, b):
        return (a @ b / 32 + 1).item() ** 3

    pairs = [(i, j) for i in range(5) for j in range(5) if i != j]
    terms = [k(x[i], x[j]) + k(y[i], y[j]) - k(x[i], y[j]) - k(x[j], y[i]) for i, j in pairs]
    assert kid(x, y) == pytest.approx(np.mean(terms), abs=1e-5)


def test_the_gate_admits_the_same_distribution_and_rejects_another():
    gate = Gate.of(feature_set(0), feature_set(1), accuracy=90)

    def passes(shift):
        sets = (feature_set(seed, shift) for seed in range(2, 22))
        return sum(not gate.faults({"kid": kid(one, gate.reference)}) for one in sets)

    assert passes(0) >= 15
    assert passes(0.3) == 0
    assert gate.faults({"accuracy": 88, "psnr": 30}) == []
    assert gate.faults({"accuracy": 87.9, "psnr": 29.9}) == ["accuracy", "psnr"]
    assert gate.faults({"kid": float("nan")}) == ["kid"]


def test_psnr():
    dark, light = ([Image.new("RGB", (4, 4), (level,) * 3)] for level in (0, 51))
    assert psnr(dark, light) == pytest.approx(20 * np.log10(5))
    assert psnr(dark, dark) == np.inf


def test_what_ships_passed_the_recorded_gate():
    table = pd.read_csv(ditlab.data_path("reference/fast_quality.csv")).fillna("")
    assert (table.query("steps == 2").fails != "").all() and (table.steps == 2).any()
    recipe = RECIPE["sampler"], RECIPE["steps"], *RECIPE["guidance_interval"]
    passed = table[table.fails == ""].set_index(["sampler", "steps", "low", "high"]).sort_index()
    assert set(passed.loc[recipe].dit) == {"", *_choose.DIT_FORMS}
    assert set(passed.loc[recipe].vae) == {"", *_choose.VAE_FORMS}
