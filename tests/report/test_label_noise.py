"""Finding mislabelled rows."""

import numpy as np
import pytest

from arctune.report import label_noise
from arctune.report.label_noise import doubt_labels
from support.training import blobs


def clusters(rows=600, classes=10, width=32, noise=0.8):
    random, labels = np.random.default_rng(0), np.arange(rows) % classes
    x = random.standard_normal((classes, width))[labels]
    return (x + noise * random.standard_normal(x.shape)).astype(np.float32), labels


def test_wrong_labels_are_found_with_their_true_class():
    x, labels = clusters()
    wrong, given = np.arange(0, 600, 11), labels.copy()
    given[wrong] = (labels[wrong] + 1 + wrong % 9) % 10
    found = doubt_labels(x, given)
    assert sorted(found.rows) == wrong.tolist() and found.checked == 600
    assert (found.classes == labels[found.rows]).all()


@pytest.mark.parametrize(("width", "noise"), [(32, 0.8), (32, 2), (32, 100), (4, 1), (2, 1)])
def test_clean_labels_are_left_alone_however_the_classes_overlap(width, noise):
    assert len(doubt_labels(*clusters(width=width, noise=noise)).rows) <= 2


def test_classes_that_neighbours_cannot_tell_apart_are_left_alone():
    x, names = blobs()
    assert not len(doubt_labels(x, np.unique(names, return_inverse=True)[1]).rows)


@pytest.mark.parametrize("jitter", [0, 0.02])
def test_copies_do_not_vouch_for_each_other_or_accuse_their_neighbours(jitter):
    x, labels = clusters()
    copies = x[0] + jitter * np.random.default_rng(1).standard_normal((100, 32))
    found = doubt_labels(np.vstack([x, copies]), np.r_[labels, [5] * 100])
    assert sorted(found.rows) == list(range(600, 700))


def test_too_little_to_judge_by():
    x, labels = clusters(rows=20)
    assert doubt_labels(x, labels) is None
    assert doubt_labels(np.ones((60, 4)), np.arange(60) % 3) is None


def test_past_its_limits_it_checks_a_sample(monkeypatch):
    monkeypatch.setattr(label_noise, "_GALLERY_ROWS", 80)
    monkeypatch.setattr(label_noise, "_MOST_PAIRS", 80 * 150)
    assert doubt_labels(*clusters(rows=2000, classes=100)).checked == 150
