"""Folders of images, and the tensors made from them."""

import json
import struct
import zlib

import numpy as np
import onnx
import pytest

from arctune.data import (
    PreprocessOptions,
    ReadOptions,
    load_preprocessor,
    make_preprocessor,
    open_dataset,
)
from arctune.errors import InputError

Image = pytest.importorskip("PIL.Image", reason="needs the image extra")

GREY = (np.arange(24).reshape(4, 6) * 11).astype(np.uint8)
GREY[0, 0] = 255
RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def model(*shape, dtype=onnx.TensorProto.FLOAT):
    value = onnx.helper.make_tensor_value_info("pixels", dtype, ["n", *shape])
    return onnx.helper.make_model(onnx.helper.make_graph([], "g", [value], [value]))


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def tensor(path, network, backbone=None, **options):
    data = open_dataset(path, labelled=False)
    made = make_preprocessor(network, data, backbone=backbone, options=PreprocessOptions(**options))
    onnx.helper.set_model_props(network, made.metadata())
    values = made.feeds(data, [0])["pixels"]
    assert np.array_equal(values, load_preprocessor(network).feeds(data, [0])["pixels"])
    return values[0]


def test_every_way_to_save_a_picture_gives_the_same_pixels(tmp_path):
    rgba = np.dstack([GREY] * 3 + [np.full_like(GREY, 255)])
    rgba[0, 0] = 0
    turned = Image.Exif()
    turned[0x0112] = 6
    paths = [
        save(tmp_path / "grey.png", GREY),
        save(tmp_path / "rgba.png", rgba),
        save(tmp_path / "deep.png", GREY.astype(np.uint16) * 257),
        save(tmp_path / "palette.gif", GREY),
        save(tmp_path / "cmyk.tif", Image.fromarray(GREY).convert("CMYK")),
        save(tmp_path / "turned.png", np.rot90(GREY).copy(), exif=turned),
        save(tmp_path / "misnamed.JPG", GREY, format="BMP"),
    ]
    for path in paths:
        pixels = tensor(path, model(4, 6, 3, dtype=onnx.TensorProto.UINT8))
        assert np.array_equal(pixels, np.dstack([GREY] * 3)), path.name


def test_layout_order_and_normalisation(tmp_path):
    path = save(tmp_path / "a.png", RGB)
    options = {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5, "image_channels": "bgr"}
    expected = (RGB[..., ::-1] / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(tensor(path, model(4, 6, 3), **options), expected, atol=1e-6)
    first = tensor(path, model(3, "h", "w"), image_size=(4, 6), **options)
    np.testing.assert_allclose(first, expected.transpose(2, 0, 1), atol=1e-6)


def test_crop_and_pad(tmp_path):
    path, byte = save(tmp_path / "a.png", GREY), onnx.TensorProto.UINT8
    assert np.array_equal(
        tensor(path, model(1, 4, 4, dtype=byte), image_fit="crop")[0], GREY[:, 1:5]
    )
    padded = tensor(path, model(1, 6, 6, dtype=byte), image_fit="pad")[0]
    assert np.array_equal(padded, np.pad(GREY, [(1, 1), (0, 0)]))


def test_settings_come_from_the_files_beside_the_model(tmp_path):
    settings = {
        "size": {"shortest_edge": 4},
        "crop_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.25] * 3,
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    pixels = tensor(save(tmp_path / "a.png", RGB), model(3, "h", "w"), backbone=tmp_path)
    np.testing.assert_allclose(
        pixels.transpose(1, 2, 0), (RGB[1:3, 2:4] / 255 - 0.5) * 4, atol=1e-6
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_size": 9}, "only 4x6"),
        ({"image_std": 0}, "above 0"),
        ({"image_mean": [0, 1]}, "one value"),
        ({"image_channels": "grey"}, "3 channels"),
    ],
)
def test_impossible_settings_are_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        tensor(save(tmp_path / "a.png", RGB), model(3, 4, 6), **options)


def test_folders_are_classes_and_clutter_is_left_out(tmp_path):
    for name in ("b/1.png", "a/x/1.png", "a/y/1.png", ".cache/1.png", "__MACOSX/b/1.png"):
        save(tmp_path / name, GREY)
    for name in ("b/._1.png", "b/Thumbs.db", "b/.DS_Store", "notes.txt"):
        (tmp_path / name).write_text("clutter")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    data = open_dataset(tmp_path)
    assert (data.classes, data.labels.tolist()) == (["a/x", "a/y", "b"], [0, 1, 2])
    assert data.notes == (f"{tmp_path}: files that are not images: 1, such as 'notes.txt'.",)


def test_a_table_of_paths(tmp_path):
    path = save(tmp_path / "photos" / "1.png", GREY)
    (tmp_path / "list.csv").write_text("file,label\nphotos\\1.png,cat\n")
    data = open_dataset(tmp_path / "list.csv")
    assert (data.kind, data.inputs([0])) == ("images", [str(path)])


def test_bad_images_are_named_or_skipped(tmp_path):
    whole = save(tmp_path / "a" / "good.png", RGB).read_bytes()
    (tmp_path / "a" / "cut.png").write_bytes(whole[:70])
    data = open_dataset(tmp_path)
    with pytest.raises(InputError, match=r"cut\.png: the image cannot be read"):
        make_preprocessor(model(3, 4, 6), data).feeds(data, [0, 1])
    header = b"IHDR" + struct.pack(">II", 12_000, 12_000) + whole[24:29]
    huge = whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]
    (tmp_path / "a" / "huge.png").write_bytes(huge)
    with pytest.raises(InputError, match=r"huge\.png: the image is past the limit"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path, options=ReadOptions(skip_bad_rows=True))) == 1


def test_later_epochs_get_the_same_pixels_without_the_files(tmp_path):
    paths = [save(tmp_path / "a" / f"{shift}.png", RGB + np.uint8(shift)) for shift in range(5)]
    data = open_dataset(tmp_path)
    preprocessor = make_preprocessor(model(3, 160, 160), data)
    first = preprocessor.feeds(data, slice(None))["pixels"]
    preprocessor.feeds(data, [3, 3, 1, 4, 0, 2])
    for path in paths:
        path.unlink()
    assert np.array_equal(preprocessor.feeds(data, [4, 0, 3, 1])["pixels"], first[[4, 0, 3, 1]])


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / f"a.{suffix}", RGB, exif=exif)
    with Image.open(path) as stored:
        upright = np.asarray(pytest.importorskip("PIL.ImageOps").exif_transpose(stored))
    network = model(*upright.shape, dtype=onnx.TensorProto.UINT8)
    np.testing.assert_array_equal(tensor(path, network), upright)


def test_damaged_exif_data_does_not_spoil_an_image(tmp_path):
    path = save(tmp_path / "a.webp", RGB, lossless=True, exif=b"MM *\0\0\0\x08")
    np.testing.assert_array_equal(tensor(path, model(4, 6, 3, dtype=onnx.TensorProto.UINT8)), RGB)


@pytest.mark.parametrize(
    "settings", [{"image_mean": ["0.5"]}, {"resample": -1}, {"rescale_factor": 0}, {"size": "8"}]
)
def test_a_wrong_setting_beside_the_model_is_named(tmp_path, settings):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=f"preprocessor_config.json .*: {min(settings)} cannot be"):
        tensor(save(tmp_path / "a.png", RGB), model(3, 4, 6), backbone=tmp_path)
