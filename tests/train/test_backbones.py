"""`finetune` with a backbone."""

import numpy as np
import onnx
import pytest
from onnx import helper

import arctune
from arctune.autodiff import Builder
from arctune.data import make_preprocessor, open_dataset
from arctune.data.inputs import Inputs
from arctune.model.backbone import open_backbone, read_model
from arctune.model.blocks import choose_adaptation
from arctune.train.frozen import partition
from support import training
from support.training import changed, cnn, run_stock, saved, sentences, stripes, weights


def named(path, prefix):
    return {name for name in weights(path) if name.startswith(prefix)}


def text_inputs(encoder):
    data, model = open_dataset(sentences()), read_model(encoder)
    return Inputs(data, make_preprocessor(model, data, backbone=encoder), model)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("settings", "prefixes"),
    [
        ({}, ()),
        ({"tune": "last"}, ("layer1",)),
        ({"tune": "last:2"}, ("layer",)),
        ({"tune": "head", "tune_weights": "*.norm?.gain"}, None),
        ({"tune": "all", "accumulate": 2}, ("layer", "table")),
    ],
    ids=str,
)
def test_only_the_chosen_weights_change(encoder, out, settings, prefixes):
    arctune.finetune(sentences(), out, backbone=encoder, epochs=1, **settings)
    gains = {f"layer{i}.norm{j}.gain" for i in (0, 1) for j in (1, 2)}
    assert changed(encoder, out) == (gains if prefixes is None else named(encoder, prefixes))


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_transformer_learns(encoder, out, device, precision):
    settings = {"tune": "all", "epochs": 8, "backbone_rate": 0.05, "precision": precision}
    held = sentences(seed=1)
    report = arctune.finetune(
        sentences(192), out, backbone=encoder, eval=held, device=device, **settings
    )
    assert report.accuracy > 0.95 and report.baselines.nearest_class_mean < 0.85
    np.testing.assert_array_equal(weights(out)["table"][0], weights(encoder)["table"][0])


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_cnn_learns(tmp_path, out, device, precision):
    settings = {"tune": "all", "epochs": 10, "backbone_rate": 0.03, "precision": precision}
    path = saved(cnn(), tmp_path / "cnn.onnx")
    report = arctune.finetune(
        stripes(), out, backbone=path, eval=stripes(seed=1), device=device, **settings
    )
    assert report.accuracy > 0.95 and report.baselines.nearest_class_mean < 0.85


def test_the_frozen_layers_are_not_in_the_step(encoder):
    backbone = open_backbone(read_model(encoder))
    chosen = choose_adaptation(backbone.pooled, "last", (), 0)[0]
    frozen, trainable = partition(backbone, chosen, text_inputs(encoder), 16)
    assert len(frozen.graph.output) == 1
    assert {v.name for v in trainable.graph.input} == {
        "attention_mask",
        frozen.graph.output[0].name,
    }
    assert not any(t.name.startswith(("layer0", "table")) for t in trainable.graph.initializer)


@pytest.mark.parametrize("pooling", ["mean", "first"])
@pytest.mark.parametrize("tune", ["projection", "last"])
def test_the_embedding_alone_has_the_backbones_interface(encoder, out, pooling, tune):
    alone = out.with_name("alone.onnx")
    arctune.finetune(
        sentences(),
        out,
        backbone=encoder,
        embedding_out=alone,
        epochs=2,
        pooling=pooling,
        tune=tune,
    )
    feeds = text_inputs(encoder).feeds(np.arange(9))
    (tokens,) = run_stock(alone, **feeds)
    pooled = (
        tokens[:, 0] if pooling == "first" else (tokens * feeds["attention_mask"][..., None]).sum(1)
    )
    for side in ("input", "output"):
        assert getattr(onnx.load(alone).graph, side) == getattr(onnx.load(encoder).graph, side)
    np.testing.assert_allclose(unit(pooled), run_stock(out, **feeds)[0], atol=1e-5)


@pytest.mark.parametrize("hidden", [(), (16,)])
def test_the_embedding_alone_of_a_feature_map(tmp_path, out, hidden):
    path, alone = saved(cnn(pooled=False), tmp_path / "cnn.onnx"), tmp_path / "alone.onnx"
    x, y = stripes()
    arctune.finetune(
        (x, y), out, backbone=path, embedding_out=alone, epochs=2, tune="last", hidden=hidden
    )
    features, *added = run_stock(alone, image=x)
    assert features.shape == (len(x), 8, 8, 8)
    embedding = added[0] if hidden else unit(features.mean((2, 3)))
    np.testing.assert_allclose(embedding, run_stock(out, image=x)[0], atol=1e-5)


def test_external_data_and_a_batch_of_one_give_the_same_model(tmp_path, out):
    plain = saved(cnn(), tmp_path / "plain.onnx")
    odd = saved(cnn(batch=1), tmp_path / "odd.onnx", save_as_external_data=True, size_threshold=64)
    x, y = stripes()
    scores = []
    for path in (plain, odd):
        arctune.finetune((x, y), out, backbone=path, epochs=2, tune="last")
        scores.append(run_stock(out, image=x)[1])
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize("tune", ["projection", "last"])
def test_a_batch_size_that_cannot_be_freed(tmp_path, out, tune):
    b = Builder(cnn(batch=1))
    model = b.to_model([b.op("ReduceSum", "features", [0])])  # mixes the rows of a larger batch
    x, y = stripes(12)
    path = saved(model, tmp_path / "one.onnx")
    report = arctune.finetune(
        (x, y), out, backbone=path, eval=(x, y), epochs=2, tune=tune, validation=0.25
    )
    predicted = [run_stock(out, image=image[None])[1].argmax() for image in x]
    assert report.accuracy == np.mean(predicted == y)
    assert changed(path, out) == named(path, "unit2" if tune == "last" else ())


def test_int8_weights_whose_product_the_runtime_rounds(tmp_path, out):
    b, random = Builder(), np.random.default_rng(0)
    x = b.input("x", np.float32, ["n", 16])
    for name in ("first", "second"):
        codes = b.initializer(name, random.integers(-127, 127, (16, 16), np.int8))
        x = b.op("MatMul", x, b.op("DequantizeLinear", codes, np.float32(0.004)))
        x = b.op("LayerNormalization", x, b.initializer(f"{name}.gain", np.ones(16, np.float32)))
    path = saved(b.to_model([b.op("Identity", x, out="embedding")]), tmp_path / "int8.onnx")
    labels = np.arange(60) % 3
    data = (random.normal(size=(60, 16)) + 8 * np.eye(16)[labels]).astype(np.float32), labels
    report = arctune.finetune(data, out, backbone=path, eval=data, tune="norms", validation=0)
    assert report.accuracy == 1 and report.facts["parity"] < 0.02


def test_an_int8_frozen_part(encoder, out):
    quantization = pytest.importorskip("onnxruntime.quantization")
    small = encoder.with_name("int8.onnx")
    quantization.quantize_dynamic(encoder, small, op_types_to_quantize=["MatMul"])
    report = arctune.finetune(sentences(), out, backbone=small, eval=sentences(), epochs=30)
    assert report.accuracy > report.baselines.nearest_class_mean
    assert "MatMulInteger" in {node.op_type for node in onnx.load(out).graph.node}
    model, texts = arctune.Classifier(out), sentences(9)[0]
    assert model.evaluate(sentences()).accuracy == report.accuracy
    assert [one.scores for one in model.predict(texts)] == [
        model.predict([text])[0].scores for text in texts
    ]


def test_ops_without_a_rule_are_listed_before_training(tmp_path, out):
    model = cnn()
    relu = next(node for node in model.graph.node if node.op_type == "Relu")
    relu.op_type = "LRN"
    relu.attribute.append(helper.make_attribute("size", 3))
    path = saved(model, tmp_path / "cnn.onnx")
    with pytest.raises(arctune.InputError, match=r"LRN \(1\).* 2,336 of 2,560"):
        arctune.finetune(stripes(), out, backbone=path, tune="all")
    arctune.finetune(stripes(), out, backbone=path, tune="last:2", epochs=1)
    assert changed(path, out) == named(path, "unit")


def test_a_trained_model_is_a_backbone_too(encoder, out):
    again = out.with_name("again.onnx")
    arctune.finetune(sentences(), out, backbone=encoder, epochs=1)
    report = arctune.finetune(sentences(), again, backbone=out, epochs=1, tune="all")
    assert report.facts["embedding"] == "embedding"
    onnx.checker.check_model(again, full_check=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"embedding": "feature"}, "Close names: features"),
        ({"tune": "last:4"}, "last 4 blocks of the 3"),
        ({"tune_weights": "decoder"}, "No weight matches 'decoder'"),
    ],
)
def test_bad_choices_are_named(tmp_path, out, arguments, message):
    with pytest.raises(arctune.InputError, match=message):
        arctune.finetune(stripes(), out, backbone=saved(cnn(), tmp_path / "cnn.onnx"), **arguments)


def test_bad_backbones_are_named(tmp_path, out):
    path = tmp_path / "cnn.onnx"
    saved(cnn(), path, save_as_external_data=True, location="cnn.data")
    with pytest.raises(arctune.InputError, match="already uses"):
        arctune.finetune(stripes(), path, backbone=path)
    with (tmp_path / "cnn.data").open("r+b") as file:
        file.truncate(2**31)
    huge = onnx.load(path, load_external_data=False)
    tensor = huge.graph.initializer.add(name="huge", data_type=1, dims=[2**29], data_location=1)
    tensor.external_data.add(key="location", value="cnn.data")
    with pytest.raises(arctune.InputError, match="limit is 2"):
        arctune.finetune(stripes(), out, backbone=saved(huge, tmp_path / "huge.onnx"))
    (tmp_path / "cnn.data").unlink()
    with pytest.raises(arctune.InputError, match=r"cnn\.data: No such file"):
        arctune.finetune(stripes(), out, backbone=path)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(arctune.InputError, match="not a whole ONNX model"):
        arctune.finetune(stripes(), out, backbone=path)


def test_a_classifiers_embedding_is_the_input_of_its_last_layer():
    b = Builder(cnn())
    logits = b.op("Add", b.op("MatMul", "features", np.ones((8, 2), "f")), np.ones(2, "f"))
    probabilities = b.op("Identity", b.op("Reshape", b.op("Softmax", logits), [-1, 2]))
    assert open_backbone(b.to_model([probabilities])).tensor == "features"
    assert open_backbone(b.to_model([logits])).tensor == logits


def test_a_float16_backbone_trains_through_float32_masters(tmp_path, out):
    b, start = Builder(), np.eye(12, dtype="f2") + 1
    product = b.op("MatMul", b.input("x", "f2", ["n", 12]), b.initializer("w", start))
    path = saved(b.to_model([product]), tmp_path / "half.onnx")
    # No single update reaches half of float16's spacing at 1.
    settings = {"tune": "all", "backbone_rate": 2e-4, "batch_size": 8, "epochs": 5}
    arctune.finetune(training.blobs(), out, backbone=path, **settings)
    assert weights(out)["w"].dtype == np.float16 and changed(path, out) == {"w"}


@pytest.mark.parametrize("tune", ["projection", "last"])
def test_without_a_mask_a_text_does_not_depend_on_the_others(encoder, out, tune):
    b, random = Builder(), np.random.default_rng(0)
    table = b.initializer("table", random.standard_normal((41, 16), "f"))
    x = b.op("Gather", table, b.input("input_ids", np.int64, ["n", "t"]))
    for name in "ab":
        x = b.op("Tanh", b.op("MatMul", x, b.initializer(name, random.random((16, 16), "f") - 0.5)))
    texts, labels = sentences()
    path = saved(b.to_model([x]), encoder)
    report = arctune.finetune((texts, labels), out, backbone=path, tune=tune, epochs=1)
    together = arctune.Classifier(out).predict(texts)
    for text, found in zip(texts[:9], together, strict=False):
        ids = np.array([[training.WORDS.index(word) + 1 for word in text.split()]])
        np.testing.assert_allclose(found.embedding, run_stock(out, input_ids=ids)[0][0], atol=1e-5)
    assert ("padding" in " ".join(report.notes)) == (tune == "last")


def test_a_damaged_evaluation_image_stops_the_run_before_training(tmp_path, out):
    image = pytest.importorskip("PIL.Image")
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    for name in ("train/a", "train/b", "test/a"):
        (tmp_path / name).mkdir(parents=True)
        image.fromarray(pixels).save(file := tmp_path / name / "1.png")
    file.write_bytes(file.read_bytes()[:1000])  # the header is whole
    out.write_bytes(b"old")
    path = saved(cnn(), tmp_path / "cnn.onnx")
    with pytest.raises(arctune.InputError, match=r"1\.png.*--skip-bad-rows"):
        arctune.finetune(tmp_path / "train", out, backbone=path, eval=tmp_path / "test")
    assert out.read_bytes() == b"old"


def test_an_input_with_no_shape_is_named(encoder, out):
    model = onnx.load(encoder)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(arctune.InputError, match=r"'input_ids' .* states no axes"):
        arctune.finetune(sentences(), out, backbone=saved(model, encoder))


def test_positions_train_through_a_cubic_resize(tmp_path, out):
    """As in DINOv2, whose positions are kept channels-last, and for a larger image."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        net (float[n, 3, 8, 8] x) => (float[n, 6] embedding)
        <int64[4] sizes = {1, 6, 4, 4}, int64[2] sides = {1, 2}> {
            patches = Conv<strides = [2, 2]>(x, filters)
            tokens = Transpose<perm = [0, 2, 3, 1]>(patches)
            planes = Transpose<perm = [0, 3, 1, 2]>(positions)
            resized = Resize<mode = "cubic">(planes, , , sizes)
            places = Transpose<perm = [0, 2, 3, 1]>(resized)
            placed = Add(tokens, places)
            states = Tanh(placed)
            embedding = ReduceMean<keepdims = 0>(states, sides)
        }""")
    for name, shape in {"filters": (6, 3, 2, 2), "positions": (1, 7, 7, 6)}.items():
        values = np.random.default_rng(0).standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    backbone = saved(model, tmp_path / "vit.onnx")
    arctune.finetune(stripes(24), out, backbone=backbone, tune="all", epochs=2, validation=0)
    assert changed(backbone, out) == {"filters", "positions"}


def test_the_result_may_not_take_the_backbones_place_in_its_folder(tmp_path):
    saved(cnn(), tmp_path / "encoder.onnx")
    with pytest.raises(arctune.InputError, match="would take it for the backbone"):
        arctune.finetune(stripes(), tmp_path / "model.onnx", backbone=tmp_path)
