from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image

import ditlab

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
TILES = [Image.new("RGB", (40, 40), colour) for colour in COLOURS]


def test_pictures_go_row_by_row():
    grid = ditlab.make_grid(TILES, columns=2)
    seen = [grid.getpixel(place) for place in ((24, 24), (68, 24), (24, 68), (68, 68))]
    assert seen == [*COLOURS, (255, 255, 255)]


def test_a_long_caption_stays_under_its_picture():
    strip = np.asarray(ditlab.make_grid(TILES[:2], ["golden retriever " * 3, ""]))[44:]
    assert strip[:, :46].min() < 100
    assert strip[:, 46:].min() == 255


def test_captions_may_be_a_tensor():
    assert ditlab.make_grid(TILES, torch.arange(3)) == ditlab.make_grid(TILES, ["0", "1", "2"])


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ([], {}, "one or more PIL images"),
        (torch.zeros(1, 4, 8, 8), {}, "ditlab.decode"),
        (TILES, {"captions": ["a"]}, "3 images but 1 captions"),
        (TILES, {"columns": 0}, "columns must be"),
    ],
)
def test_bad_input(images, options, message):
    with pytest.raises(ValueError, match=message):
        ditlab.show_grid(images, **options)


def test_a_caption_that_no_font_can_draw_is_named(monkeypatch):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    with pytest.warns(UserWarning, match=r"numbered: \(1\) 猫, \(2\) 犬\."):
        grid = ditlab.make_grid(TILES, ["猫", "лиса", "犬"])
    assert grid == ditlab.make_grid(TILES, ["(1)", "лиса", "(2)"])


@pytest.mark.filterwarnings("error")
def test_another_font_is_found_for_other_letters(monkeypatch, tmp_path):
    (tmp_path / "broken.ttf").write_text("no font")
    fonts = [tmp_path / "broken.ttf", Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf")]
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: [*map(str, fonts)])
    one, other = ("\N{MATHEMATICAL FRAKTUR SMALL A}", "\N{MATHEMATICAL FRAKTUR SMALL B}")
    assert ditlab.make_grid(TILES[0], one) != ditlab.make_grid(TILES[0], other), "two empty boxes"
