"""A damaged file is refused with a message that names it, or is read as far as it is whole."""

import pytest

from robustness import data_files, stored_files
from robustness.properties import holds


@pytest.mark.parametrize(
    "files",
    [
        data_files.damaged_tables,
        data_files.odd_json_values,
        data_files.damaged_arrays,
        data_files.odd_arrays,
        data_files.damaged_images,
    ],
)
def test_data(files):
    assert holds(files, 120) >= {"refused", "read"}


@pytest.mark.parametrize("version", [1, 2])
def test_checkpoints(version):
    assert "refused" in holds(stored_files.damaged_checkpoints, 20, version)


@pytest.mark.parametrize(
    "files", [stored_files.damaged_classifiers, stored_files.damaged_backbones]
)
def test_models(files):
    assert holds(files, 20) == {"refused", "ran"}
