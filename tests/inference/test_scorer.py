"""The best classes of given embeddings."""

import numpy as np
import pytest

from arctune.inference import scorer


@pytest.mark.parametrize("each", [1, 3])
@pytest.mark.parametrize("top", [1, 4, 99])
def test_blocks_of_rows_and_classes_find_what_one_product_finds(monkeypatch, device, top, each):
    monkeypatch.setattr(scorer, "MOST_SCORES", 7 * 16 * each)
    monkeypatch.setattr(scorer, "_BLOCK_ROWS", 16)
    random = np.random.default_rng(0)
    rows, centres = random.normal(size=(50, 6)), random.normal(size=(23, each, 6))
    unit = [x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (rows, centres)]
    cosines = np.einsum("rw,csw->rcs", *unit).max(2)
    classes, scores = scorer.score_embeddings(rows, centres, top, device)
    tolerance = 1e-6 if device == "cpu" else 1e-2  # a GPU multiplies with 10 mantissa bits
    for found in (scores, np.take_along_axis(cosines, classes, 1)):
        np.testing.assert_allclose(found, -np.sort(-cosines)[:, :top], atol=tolerance)


@pytest.mark.parametrize("top", [1, 5])
def test_the_lower_class_wins_a_tie(monkeypatch, top):
    monkeypatch.setattr(scorer, "MOST_SCORES", 7 * 2048)
    centres = np.eye(2, dtype="f")[np.arange(40) % 2, None]
    classes, _ = scorer.score_embeddings(np.eye(2, dtype="f"), centres, top)
    assert classes.tolist() == [[0, 2, 4, 6, 8][:top], [1, 3, 5, 7, 9][:top]]
