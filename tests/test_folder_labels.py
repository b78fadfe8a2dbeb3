"""A folder's labels mean their classes in training, sampling and scoring."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import ditlab
from ditlab import quality, training
from support import seeded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MODEL = training.new_dit(["a", "b", "star", "moon"], latent_size=2, width=8, depth=1, device="cpu")
MODEL.proj_out_2.weight.data.normal_(generator=seeded())
MODEL.proj_out_1.weight.data.normal_(generator=seeded())
NAMES = ["moon", "moon", "star", "star"]


def labels_of(root, names=NAMES):
    for number, name in enumerate(names):
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16)).save(root / name / f"{number}.png")
    return training.read_folder(root, 16).labels


@pytest.fixture
def labels(tmp_path):
    return labels_of(tmp_path)


def saved_and_loaded(labels):
    torch.save(labels, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def shuffled_in_place(labels):
    labels[:] = labels[[3, 0, 2, 1]]
    return labels


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x[x == 1],
        lambda x: x[[3, 0]],
        lambda x: x[2],
        lambda x: x.clone().flip(0)[1:],
        lambda x: x.detach().to("cpu", torch.int32).long().repeat(2),
        lambda x: torch.cat([x[3:], x]),
        lambda x: torch.stack([x[3], x[0]]),
        lambda x: torch.index_select(x, 0, torch.tensor([2, 0])),
        lambda x: x.view(2, 2)[:, 0],
        lambda x: x.split(3)[1],
        lambda x: x.sort(descending=True).values,
        lambda x: x.unique(),
        lambda x: [label for label in x if label == 1],
        lambda x: next(iter(DataLoader(TensorDataset(x), 3, sampler=[3, 0, 2])))[0],
        lambda x: copy.deepcopy(x)[x == 1],
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: saved_and_loaded(x)[1:],
        shuffled_in_place,
    ],
)
def test_they_keep_their_classes(labels, change):
    expected = torch.as_tensor(change(torch.tensor([0, 0, 1, 1]))).reshape(-1)
    assert ditlab.class_ids(MODEL, change(labels)) == [3 - number for number in expected.tolist()]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.tolist(),
        lambda x: x[x == 1].numpy(),
        lambda x: torch.tensor([int(label) for label in x]),
        lambda x: torch.cat([torch.tensor([3]), x]),
    ],
)
def test_where_only_numbers_are_left_that_is_said(labels, change):
    with pytest.warns(UserWarning, match="selects the class '[ab]'. In a folder.*'(moon|star)'"):
        ditlab.class_ids(MODEL, change(labels))


def test_two_folders_join_by_name(labels, tmp_path_factory):
    others = labels_of(tmp_path_factory.mktemp("others"), ["b", "star"])
    assert ditlab.class_ids(MODEL, torch.cat([labels, others])) == [3, 3, 2, 2, 1, 2]
    assert ditlab.class_ids(MODEL, [labels[0], others[0], "a"]) == [3, 1, 0]


def test_they_are_still_a_tensor_of_the_folders_numbers(labels):
    assert (repr(labels), f"{labels[2]:02}") == ("tensor([0, 0, 1, 1])", "01")
    assert type(labels == 1) is type(torch.ones(2)[labels]) is torch.Tensor
    assert np.asarray(labels).tolist() == labels.tolist() == [0, 0, 1, 1]
    moved = labels.clone()
    moved += 2
    assert ditlab.class_ids(MODEL, moved) == ditlab.class_ids(MODEL, labels + 2) == [2, 2, 3, 3]


def test_training_and_sampling_agree_with_the_names(labels):
    latents, recipe = torch.ones(4, 4, 2, 2), training.Recipe(steps=2, label_dropout=0)

    def results(given):
        return (
            training.train(MODEL, latents, given, recipe, keep=given[:1]).losses,
            training.diffusion_loss(MODEL, latents, given, seeded()).item(),
            ditlab.sample_latents(MODEL, given, steps=2).tolist(),
        )

    assert results(labels) == results(NAMES) != results(NAMES[::-1])


def test_a_class_that_the_model_lacks_is_named(tmp_path):
    labels = labels_of(tmp_path, ["comet", "moon", "p", "q", "sun"])
    assert ditlab.class_ids(MODEL, labels[1]) == [3]
    with pytest.warns(UserWarning, match="'comet' on 'a'.*add_classes"):
        ditlab.sample_latents(MODEL, labels[0], steps=2)
    with pytest.raises(ValueError, match="Unknown class name 'sun'"):
        ditlab.class_ids(MODEL, labels[4])


def test_a_judge_takes_them_or_names(labels, tmp_path_factory):
    found = torch.rand(4, 8, generator=seeded()) + 3 * labels[:, None]
    stars = labels_of(tmp_path_factory.mktemp("stars"), ["star", "star"])
    by_folder, by_name = quality.Judge(found, labels), quality.Judge(found.flip(0), NAMES[::-1])
    assert (by_folder(found).tolist(), by_name(found).tolist()) == ([0, 0, 1, 1], NAMES)
    for judge in (by_folder, by_name):
        assert judge.accuracy(found, labels) == judge.accuracy(found, NAMES) == 100
        assert (judge.accuracy(found[2:], stars), judge.accuracy(found[:2], stars)) == (100, 0)
    assert quality.variety(found, labels) == quality.variety(found, NAMES)
