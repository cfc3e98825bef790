"""Images reach a backbone as its publisher's library, and the flags, would give them."""

import json
import struct
import zlib

import numpy as np
import onnx
import pytest

from arctune.data import PreprocessOptions, load_preprocessor, make_preprocessor, open_dataset
from arctune.data.modalities.images import ImagePreprocessor
from arctune.errors import InputError

Image = pytest.importorskip("PIL.Image", reason="needs the image extra")

SHAPES = [(53, 97), (97, 53), (64, 64), (301, 258), (45, 70)]
FIRST_KEYS = {"version", "kind", "input", "dtype", "layout", "height", "width", "channels", "fit"}
FIRST_KEYS |= {"crop_fraction", "resample", "mean", "std"}


def network(channels=3):
    value = onnx.helper.make_tensor_value_info("x", 1, ["n", channels, "h", "w"])
    return onnx.helper.make_model(onnx.helper.make_graph([], "g", [value], [value]))


def folder_of(folder, arrays, suffix="png"):
    folder.mkdir()
    for number, array in enumerate(arrays):
        Image.fromarray(array).save(folder / f"{number}.{suffix}")
    return open_dataset(folder, labelled=False)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    random = np.random.default_rng(0)
    arrays = [random.integers(0, 256, (*shape, 3), np.uint8) for shape in SHAPES]
    return folder_of(tmp_path_factory.mktemp("images") / "photos", arrays)


def pictures(data):
    return [Image.open(path).convert("RGB") for path in data.inputs(slice(None))]


def stored(preprocessor, channels=3):
    model = network(channels)
    onnx.helper.set_model_props(model, preprocessor.metadata())
    return load_preprocessor(model)


def prepared(data, folder, config, name="preprocessor_config.json", **flags):
    (folder / name).write_text(json.dumps(config))
    options = PreprocessOptions(**flags)
    return stored(make_preprocessor(network(), data, backbone=folder, options=options))


def fed(preprocessor, data):
    return preprocessor.feeds(data, slice(None))["x"]


CLASSES = (
    "Beit Bit Blip ChineseCLIP CLIP ConvNext DeiT EfficientNet Flava Levit MobileNetV1 MobileNetV2 "
    "MobileViT PoolFormer Pvt Segformer Siglip ViT"
)
CROP = {"do_center_crop": True, "crop_size": {"height": 32, "width": 29}}
MEAN = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
CONFIGS = [
    *((name, {}) for name in CLASSES.split()),
    *((name, {"size": 37, **CROP, **MEAN}) for name in CLASSES.split() if name != "ConvNext"),
    *(
        (name, {"size": {"height": 41, "width": 36}, **CROP, "resample": 0})
        for name in CLASSES.split()
        if name != "ConvNext"
    ),
    ("ViT", {"size": 32, "do_normalize": False, "image_mean": None}),
    ("ViT", {"size": [32, 20], "do_rescale": False, "image_mean": [120, 110, 100]}),
    ("CLIP", {"size": 27, "crop_size": 32}),
    ("CLIP", {"use_square_size": True}),
    ("ConvNext", {"size": 48, "crop_pct": 0.95}),
    ("PoolFormer", {"size": {"height": 32, "width": 32}, "crop_size": 32}),
    ("MobileViT", {"size": 36, "crop_size": 32, "do_flip_channel_order": False}),
    ("EfficientNet", {"size": 32, "rescale_offset": True, "rescale_factor": 1 / 127.5, **MEAN}),
    ("EfficientNet", {"size": 32, "include_top": False, **MEAN}),
    ("EfficientNet", {"size": 32, "do_normalize": False, **MEAN}),
]


@pytest.mark.parametrize(("name", "config"), CONFIGS)
def test_pixels_equal_those_of_transformers(photos, tmp_path, name, config):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    old = isinstance(config.get("size"), int)
    named = {"feature_extractor_type": f"{name}FeatureExtractor"}
    named = named if old else {"image_processor_type": f"{name}ImageProcessor"}
    ours = fed(prepared(photos, tmp_path, config | named), photos)
    processor = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(tmp_path)
    theirs = np.array(processor(pictures(photos))["pixel_values"])
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6 * np.abs(theirs).max())


def test_the_class_may_come_from_the_model_and_the_settings_from_a_processor(photos, tmp_path):
    named = prepared(
        photos, tmp_path, {"size": 32, "image_processor_type": "ConvNextImageProcessor"}
    )
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    assert prepared(photos, tmp_path, {"size": 32}) == named
    (tmp_path / "preprocessor_config.json").unlink()
    nested = {"image_processor": {"size": 32}}
    assert prepared(photos, tmp_path, nested, "processor_config.json") == named


# For each of the first two photos, what timm 1.0 resizes to, and the crop's corner: x, then y.
TIMM = [
    ("center", (32, 32), [((64, 35), (16, 2)), ((35, 64), (2, 16))]),
    ("center", (32, 21), [((64, 35), (22, 2)), ((23, 42), (1, 5))]),
    ("squash", (32, 21), [((23, 35), (1, 2)), ((23, 35), (1, 2))]),
    ("border", (32, 32), [((35, 19), (2, -6)), ((19, 35), (-6, 2))]),
]


@pytest.mark.parametrize(("mode", "size", "geometry"), TIMM)
def test_pixels_equal_those_of_timm(photos, tmp_path, mode, size, geometry):
    config = {"pretrained_cfg": {"input_size": [3, *size], "crop_pct": 0.9, "crop_mode": mode}}
    ours = fed(prepared(photos, tmp_path, config, "config.json"), photos)
    for values, picture, (resized, (x, y)) in zip(ours, pictures(photos), geometry, strict=False):
        canvas = Image.new("RGB", size[::-1], (124, 116, 104))
        canvas.paste(picture.resize(resized, Image.BICUBIC), (-x, -y))
        expected = (np.asarray(canvas) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        np.testing.assert_allclose(values.transpose(1, 2, 0), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ({"size": {"shortest_edge": 80, "longest_edge": 133}}, "--image-size and --image-fit"),
        ({"size": {"shortest_edge": 32}}, "give --image-fit"),
        ({"size": 32, "do_thumbnail": True}, "do_thumbnail; give --image-fit"),
        ({"image_processor_type": "ConvNextImageProcessor", **CROP}, "twice; give --image-fit"),
        ({"do_resize": False, "crop_size": 32}, "give --image-fit"),
    ],
)
def test_settings_that_cannot_be_followed_name_the_flags(photos, tmp_path, config, flags):
    with pytest.raises(InputError, match=flags):
        prepared(photos, tmp_path, config | MEAN)
    made = prepared(photos, tmp_path, config | MEAN, image_size=16, image_fit="pad")
    assert (made.height, made.fit, made.mean) == (16, "pad", MEAN["image_mean"])


def test_each_flag_changes_only_its_own_setting(photos, tmp_path):
    config = {"size": 40, "crop_size": 32, **MEAN}

    def pixels(config, **flags):
        return fed(prepared(photos, tmp_path, config, **flags), photos)

    smaller, own = config | {"size": 20, "crop_size": 16}, pixels(config)
    np.testing.assert_array_equal(pixels(config, image_size=16), pixels(smaller))
    np.testing.assert_array_equal(pixels(config, image_channels="bgr"), own[:, ::-1])
    np.testing.assert_array_equal(pixels(config, image_fit="crop"), own)
    np.testing.assert_array_equal(pixels(config, image_fit="stretch"), pixels({"size": 32, **MEAN}))
    assert prepared(photos, tmp_path, config, image_std=0.3).mean == MEAN["image_mean"]
    assert prepared(photos, tmp_path, {}, image_std=0.3).mean == [0.485, 0.456, 0.406]
    assert prepared(photos, tmp_path, {}, image_mean=0.3).std == [0.229, 0.224, 0.225]
    assert prepared(photos, tmp_path, {"size": 32}).mean == [0.485, 0.456, 0.406]


@pytest.mark.parametrize("key", ["mean", "std"])
def test_values_for_pixels_of_0_to_255_are_refused(photos, tmp_path, key):
    with pytest.raises(InputError, match=f"--image-{key} 0.5$"):
        prepared(photos, tmp_path, {}, **{f"image_{key}": 127.5})


def test_a_record_has_the_later_keys_only_where_they_matter(photos, tmp_path):
    def keys(config):
        return set(json.loads(prepared(photos, tmp_path, config).metadata()["preprocessing"]))

    assert keys({"size": 32}) == FIRST_KEYS
    assert keys({"size": 36, "crop_size": 32}) == FIRST_KEYS | {"resize", "convention"}


def test_a_record_without_resize_crops_in_one_resampling(photos):
    first = ImagePreprocessor("x", "float32", "NCHW", 8, 8, "rgb", "crop", 0.5, "bicubic", [0], [1])
    expected = pictures(photos)[0].resize((8, 8), Image.BICUBIC, (35.25, 13.25, 61.75, 39.75))
    values = fed(stored(first), photos)[0].transpose(1, 2, 0)
    np.testing.assert_allclose(values, np.asarray(expected) / 255, atol=1e-6)


def test_a_thin_strip_is_not_enlarged_whole(tmp_path):
    data = folder_of(tmp_path / "strip", [np.full((1, 60_000), 255, np.uint8)])
    config = {"size": 256, "crop_size": 224, "do_normalize": False}
    assert (fed(prepared(data, tmp_path, config), data) == 1).all()


RAMP = np.linspace(0, 1, 64 * 64).reshape(64, 64)
PLAIN = PreprocessOptions(image_size=64, image_mean=0, image_std=1)


def trained_on(data):
    return stored(ImagePreprocessor.for_model(network(1), None, PLAIN, None, data), 1)


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *(("uint16", 0, white) for white in (255, 1023, 4095, 65535)),
        ("uint16", 29_000, 30_500),
        ("int32", 0, 255),
        ("int32", -1024, 3071),
        ("int32", 0, 2**24),
        *(("float32", 0, white) for white in (0.001, 1, 255)),
        ("float32", -1, 1),
    ],
)
def test_deep_pixels_keep_their_contrast_and_brightness(tmp_path, dtype, black, white):
    bright, dim = ((black + RAMP * share * (white - black)).astype(dtype) for share in (1, 0.2))
    made = trained_on(folder_of(tmp_path / "train", [bright, dim], "tif"))
    assert (made.levels is None) == (white in (1, 65535) and black == 0)
    values = fed(made, folder_of(tmp_path / "new", [dim], "tif"))
    np.testing.assert_allclose(values[0, 0], RAMP * 0.2, atol=1 / 255)


def test_a_hot_pixel_does_not_set_the_range(tmp_path):
    pixels = (RAMP * 1023).astype(np.uint16)
    pixels[3, 3] = 65535
    assert trained_on(folder_of(tmp_path / "train", [pixels])).levels == {"uint16": [0, 1023]}


@pytest.mark.parametrize("other", [(RAMP * 65535).astype(np.uint16), RAMP.astype(np.float32)])
def test_an_image_on_another_scale_is_refused(tmp_path, other):
    made = trained_on(folder_of(tmp_path / "train", [(RAMP * 1023).astype(np.uint16)]))
    with pytest.raises(InputError, match=r"0\.tif: .* range"):
        fed(made, folder_of(tmp_path / "new", [other], "tif"))


def test_deep_colour_that_would_be_black_is_refused(tmp_path):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    pixel = chunk(b"IDAT", zlib.compress(struct.pack(">BHHH", 0, 1023, 500, 0)))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixel + chunk(b"IEND", b""))
    with pytest.raises(InputError, match="16-bit colour"):
        trained_on(open_dataset(tmp_path, labelled=False))
