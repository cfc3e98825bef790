"""A data set knows the files that it reads, so that no output replaces one."""

import numpy as np
import pytest
from PIL import Image

from arctune.data import ReadOptions, open_dataset


@pytest.fixture
def photos(tmp_path):
    paths = [tmp_path / "photos" / name / "1.png" for name in ("cat", "dog")]
    for path in paths:
        path.parent.mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(path)
    return paths


def test_an_array_and_its_labels_are_known_under_any_name(tmp_path):
    x, beside, named = (tmp_path / name for name in ("x.npy", "x_labels.txt", "other.txt"))
    np.save(x, np.eye(2))
    beside.write_text("a\nb\n")
    named.write_text("a\nb\n")
    (tmp_path / "link").symlink_to(x)
    (tmp_path / "hard").hardlink_to(beside)
    whole = open_dataset(x)
    for data in (whole, open_dataset(whole.subset([1]).like(whole).with_classes(["b"]))):
        assert all(data.reads(tmp_path / name) for name in (x, beside, "link", "hard"))
        assert not any(data.reads(path) for path in (named, tmp_path / "new", x / "below"))
    data = open_dataset(x, options=ReadOptions(labels_file=named))
    assert data.reads(named) and not data.reads(beside)


def test_images_are_known_in_folders_tables_and_lists(tmp_path, photos):
    table, model = tmp_path / "t.csv", tmp_path / "photos" / "model.onnx"
    table.write_text("image,label\nphotos/cat/1.png,cat\nphotos/dog/1.png,dog\n")
    model.write_text("no image")
    for source in (tmp_path / "photos", table, (photos, ["cat", "dog"])):
        data = open_dataset(source).subset([0])
        assert all(map(data.reads, photos)) and not data.reads(model)
        assert data.reads(table) == (source == table)


def test_an_image_that_was_skipped_is_still_known(tmp_path, photos):
    photos[0].write_text("damaged")
    data = open_dataset(tmp_path / "photos", options=ReadOptions(skip_bad_rows=True))
    assert len(data) == 1 and data.reads(photos[0])
