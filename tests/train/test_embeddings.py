"""A backbone gives the embedding that its publisher meant."""

import json

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import helper

import arctune
from arctune.autodiff import Builder
from arctune.data import PreprocessOptions
from arctune.model.backbone import open_backbone, read_model
from arctune.model.blocks import choose_adaptation
from arctune.model.sources import backbone_files
from arctune.runtime import import_onnxruntime
from arctune.train.inspection import inspect_backbone
from arctune.train.opening import open_inputs
from arctune.train.settings import Settings
from support import training
from support.training import cnn, run_stock, saved, sentences, stripes

TEXTS = ["w1 w5 w9 w4", "w2", "w0 w7"]
POOLINGS = {
    "cls": lambda x, positions: x[0],
    "max": lambda x, positions: x.max(0),
    "mean": lambda x, positions: x.mean(0),
    "mean_sqrt_len_tokens": lambda x, positions: x.sum(0) / np.sqrt(len(x)),
    "weightedmean": lambda x, positions: positions @ x / positions.sum(),
    "lasttoken": lambda x, positions: x[-1],
}


def random(*shape):
    return np.random.default_rng(sum(shape)).normal(0, 0.3, shape).astype("f")


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def publish(encoder, *modules):
    """Each module is its class, its settings and perhaps its weights."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config, *weights) in enumerate(modules, 1):
        (folder := encoder.with_name(f"{number}_{kind}")).mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        for tensors in weights:
            safetensors.numpy.save_file(tensors, folder / "model.safetensors")
        entries.append({"path": folder.name, "type": f"sentence_transformers.models.{kind}"})
    encoder.with_name("modules.json").write_text(json.dumps(entries))


def dense(rows, columns, activation="Tanh"):
    weights = {"linear.weight": random(rows, columns), "linear.bias": random(rows)}
    return "Dense", {"activation_function": f"torch.nn.modules.activation.{activation}"}, weights


def token_feeds(text):
    ids = np.array([[training.WORDS.index(word) + 1 for word in text.split()]])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def states(encoder, prefix=""):
    return [run_stock(encoder, **token_feeds(prefix + text))[0][0] for text in TEXTS]


def embedded(backbone, train=None, rows=TEXTS, **settings):
    out = backbone.with_name("out.onnx")
    settings = {"tune": "head", "epochs": 1, **settings}
    arctune.finetune(train or sentences(12), out, backbone=backbone, **settings)
    return np.array([found.embedding for found in arctune.Classifier(out).predict(rows)])


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_side_by_side(encoder, include_prompt):
    modes = list(reversed(POOLINGS))
    publish(encoder, ("Pooling", {"pooling_mode": modes, "include_prompt": include_prompt}))
    skip = 0 if include_prompt else 2
    expected = [
        np.concatenate([POOLINGS[mode](x[skip:], np.arange(skip, len(x)) + 1) for mode in modes])
        for x in states(encoder, "w8 w9 ")
    ]
    got = embedded(encoder, preprocess=PreprocessOptions(prefix="w8 w9 "))
    np.testing.assert_allclose(got, unit(np.array(expected)), atol=1e-5)


def test_the_older_format_with_layers_and_the_flags_that_override_it(encoder):
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    publish(encoder, ("Pooling", flags), ("Normalize", {}), dense(8, 32))
    pooled = unit(np.array([np.r_[x[0], x.mean(0)] for x in states(encoder)]))
    expected = unit(np.tanh(pooled @ random(8, 32).T + random(8)))
    np.testing.assert_allclose(embedded(encoder), expected, atol=1e-5)
    np.testing.assert_allclose(embedded(encoder, embedding="last_hidden_state"), pooled, atol=1e-5)
    last = unit(np.array([x[-1] for x in states(encoder)]))
    np.testing.assert_allclose(embedded(encoder, pooling="last"), last, atol=1e-5)


@pytest.mark.parametrize("held", [0, 1, 2])
def test_a_module_that_the_file_holds_is_not_applied_again(encoder, held):
    publish(encoder, ("Pooling", {"pooling_mode": "cls"}), dense(16, 16), dense(16, 16))
    expected = np.array([x[0] for x in states(encoder)])
    b = Builder(read_model(encoder))
    x = b.op("Gather", "last_hidden_state", np.array(0), axis=1)
    for number in range(2):
        expected = np.tanh(expected @ random(16, 16).T + random(16))
        if number < held:
            x = b.op("Tanh", b.op("Gemm", x, random(16, 16), random(16), transB=1))
    outputs = ["last_hidden_state", b.op("Identity", x, out="sentence_embedding")]
    saved(b.to_model(outputs), encoder)
    np.testing.assert_allclose(embedded(encoder), unit(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (("LSTM", {}), "LSTM .* is not one that"),
        (dense(8, 16, "PReLU"), "unknown activation .*PReLU"),
        (dense(8, 16)[:2], "has no model.safetensors"),
        (("Normalize", {"module_input_name": "token_embeddings"}), "works on 'token_embeddings'"),
    ],
)
def test_other_modules_are_refused_by_name(encoder, module, message):
    publish(encoder, ("Pooling", {"pooling_mode": "mean"}), module)
    with pytest.raises(arctune.InputError, match=message):
        embedded(encoder)


@pytest.mark.parametrize(
    ("mode", "module", "added"),
    [
        ("mean", ("Normalize", {}), False),
        ("weightedmean", ("Normalize", {}), False),
        ("max", ("Normalize", {}), True),
        ("lasttoken", dense(8, 16), True),
    ],
)
def test_the_embedding_alone_follows_the_modules(encoder, mode, module, added):
    publish(encoder, ("Pooling", {"pooling_mode": mode}), module)
    alone = encoder.with_name("alone.onnx")
    expected = embedded(encoder, tune="last", embedding_out=alone, validation=0)
    for text, embedding in zip(TEXTS, expected, strict=True):
        (x,), *others = run_stock(alone, **token_feeds(text))
        assert bool(others) == added
        got = others[0][0] if added else unit(POOLINGS[mode](x, np.arange(len(x)) + 1))
        np.testing.assert_allclose(got, embedding, atol=1e-5)
    changed = {name.split(".")[0] for name in training.changed(encoder, alone)}
    assert changed == {"layer1"}


def test_cut_texts_are_counted(encoder):
    texts, labels = sentences()
    options = PreprocessOptions(max_length=5)
    out = encoder.with_name("out.onnx")
    report = arctune.finetune((texts, labels), out, backbone=encoder, preprocess=options, epochs=1)
    cut = sum(len(text.split()) > 5 for text in texts)
    assert any(note.startswith(f"{cut} of the 96 texts") for note in report.notes)


def test_the_files_that_a_backbone_reads(encoder):
    publish(encoder, ("Pooling", {"pooling_mode": "mean"}), dense(8, 16))
    saved(onnx.load(encoder), encoder, save_as_external_data=True, location="weights.bin")
    expected = {path for path in encoder.parent.rglob("*") if path.is_file()}
    encoder.with_name("notes.json").write_text("{}")
    assert set(backbone_files(encoder, None)) == expected and len(expected) == 7


def test_the_former_defaults(encoder):
    publish(encoder, ("Pooling", {"pooling_mode": "cls"}), dense(8, 16))
    encoder.with_name("sentence_bert_config.json").write_text('{"max_seq_length": 4}')
    arguments = (sentences(), encoder, encoder, None, Settings(), None, None)
    backbone, inputs, width = open_inputs(*arguments, former_defaults=True)
    assert (backbone.pooling.modes, inputs.preprocessor.max_length, width) == (("mean",), 512, 16)


def test_the_former_defaults_take_labels_whole():
    labels = ["['cat']", "cat;dog", "cat;owl"]
    arguments = ((np.eye(3), labels), None, None, None, Settings(), None, None)
    assert list(open_inputs(*arguments, former_defaults=True)[1].data.classes) == labels


def vision_transformer(*outputs):
    b = Builder()
    patches = b.op(
        "Conv", b.input("pixels", "f", ["n", 3, 8, 8]), random(6, 3, 4, 4), strides=[4, 4]
    )
    patches = b.op("Transpose", b.op("Reshape", patches, [0, 6, 4]), perm=[0, 2, 1])
    token = b.op("Expand", random(1, 1, 6), b.sizes(["n", 1, 6]))
    x = b.op(
        "MatMul", b.op("Concat", token, patches, axis=1), random(6, 6), out="last_hidden_state"
    )
    first = b.op("Gather", x, np.array(0), axis=1)
    layer = b.op("Gemm", first, random(6, 6), out="image_embeds")
    b.op("Identity", b.op("Tanh", layer) if "tanh" in outputs else first, out="pooler_output")
    return b.to_model([name for name in outputs if name != "tanh"])


@pytest.mark.parametrize(
    ("outputs", "mode", "tensor", "pooling"),
    [
        (["last_hidden_state", "pooler_output"], None, "pooler_output", None),
        (["last_hidden_state", "pooler_output"], "mean", "last_hidden_state", "mean"),
        (["last_hidden_state", "pooler_output", "image_embeds"], None, "image_embeds", None),
        (["last_hidden_state"], None, "last_hidden_state", "first"),
        (["pooler_output", "last_hidden_state", "tanh"], None, "last_hidden_state", "first"),
        (["pooler_output", "tanh"], None, "last_hidden_state", "first"),
    ],
)
def test_a_models_own_embedding_comes_first(outputs, mode, tensor, pooling):
    backbone = open_backbone(vision_transformer(*outputs), mode=mode)
    assert backbone.tensor == tensor
    assert pooling is None or backbone.pooling.modes == (pooling,)


def test_a_model_of_images_and_texts_embeds_either(encoder):
    b, images = Builder(read_model(encoder)), stripes(12)
    texts = unit(np.array([x[0] for x in states(encoder)]))
    b.op("Gather", "last_hidden_state", np.array(0), axis=1, out="text_embeds")
    pixels = b.input("pixel_values", "f", ["m", 3, 8, 8])
    b.op("ReduceMean", pixels, [2, 3], keepdims=0, out="image_embeds")
    saved(b.to_model(["text_embeds", "image_embeds"]), encoder)
    np.testing.assert_allclose(embedded(encoder), texts, atol=1e-5)
    got = embedded(encoder, images, images[0])
    np.testing.assert_allclose(got, unit(images[0].mean((2, 3))), atol=1e-5)


@pytest.mark.parametrize(
    "steps",
    [
        [("Transpose", {"perm": [0, 2, 3, 1]})],
        [("Reshape", [0, 8, 64])],
        [("Reshape", [0, 8, 64]), ("Transpose", {"perm": [0, 2, 1]})],
        [("GlobalAveragePool", {}), ("Reshape", [-1, 1, 1, 8])],
    ],
    ids=str,
)
def test_the_channels_are_found_where_all_sizes_are_equal(tmp_path, steps):
    b, x = Builder(cnn(pooled=False)), "features"
    for op, setting in steps:
        x = b.op(op, x, **setting) if isinstance(setting, dict) else b.op(op, x, setting)
    path, images = saved(b.to_model([x]), tmp_path / "map.onnx"), stripes(12)
    expected = unit(run_stock(cnn(), image=images[0])[0])
    np.testing.assert_allclose(embedded(path, images, images[0]), expected, atol=1e-5)
    alone = tmp_path / "alone.onnx"
    embedded(path, images, images[0], tune="projection", embedding_out=alone)
    assert onnx.load(alone).graph.output == onnx.load(path).graph.output


@pytest.mark.parametrize("target", [[1, -1], [4, 8]])
def test_a_batch_size_that_only_the_graph_holds(tmp_path, target):
    b, images = Builder(cnn()), stripes(13)
    path = saved(b.to_model([b.op("Reshape", "features", target)]), tmp_path / "traced.onnx")
    expected = unit(run_stock(cnn(), image=images[0])[0])
    np.testing.assert_allclose(embedded(path, images, images[0]), expected, atol=1e-5)


def test_rows_that_a_graph_would_mix_run_alone(tmp_path):
    b, images = Builder(cnn()), stripes(12)
    scaled = b.op("Sub", "features", b.op("ReduceMean", "features"))
    path = saved(b.to_model([scaled]), tmp_path / "mixing.onnx")
    features = run_stock(cnn(), image=images[0])[0]
    expected = unit(features - features.mean(1, keepdims=True))
    np.testing.assert_allclose(embedded(path, images, images[0]), expected, atol=1e-5)


@pytest.mark.parametrize("tensor", [None, "inner"])
def test_onnx_runtimes_own_ops_at_an_old_opset(tmp_path, tensor):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 11, "com.microsoft": 1]>
        g (float[n, 2, 3] x) => (float[n, 2, 3] y) <float[3] gain = {1, 2, 3}> {
            a = com.microsoft.BiasGelu(x, gain)
            b = LayerNormalization<axis = -1>(a, gain)
            c = Softmax<axis = 2>(b)
            d = Softmax<axis = 1>(c)
            inner = SimplifiedLayerNormalization<axis = -1>(d, gain)
            y = Identity(inner)
        }"""
    )
    path, x = saved(model, tmp_path / "optimised.onnx"), random(12, 2, 3)
    (y,) = import_onnxruntime().InferenceSession(path).run(None, {"x": x})
    got = embedded(path, (x, np.arange(12) % 2), x, embedding=tensor)
    np.testing.assert_allclose(got, unit(y.mean(1)), atol=1e-5)
    alone = tmp_path / "alone.onnx"
    embedded(
        path, (x, np.arange(12) % 2), x, embedding=tensor, tune="projection", embedding_out=alone
    )
    assert inspect_backbone(path, path, tensor, 1, None)["choices"][0]["cache_bytes"] == 12


def test_integer_codes_are_not_text(tmp_path):
    b, codes = Builder(), np.arange(24).reshape(12, 2) % 5
    rows = b.op("Gather", random(5, 4), b.input("category_ids", np.int64, ["n", 2]))
    path, labels = saved(b.to_model([rows]), tmp_path / "codes.onnx"), np.arange(12) % 2
    got = embedded(path, (codes, labels), codes)
    np.testing.assert_allclose(got, unit(random(5, 4)[codes].mean(1)), atol=1e-5)
    with pytest.raises(arctune.InputError, match=r"holds 0\.5, .* whole numbers"):
        embedded(path, (codes + 0.5, labels))


def test_sound_with_a_mask_trains_and_is_inspected(tmp_path):
    b, x = Builder(), random(12, 800)
    mask = b.cast(b.input("attention_mask", np.int64, ["n", "t"]), "f")
    wave = b.op("Unsqueeze", b.op("Mul", b.input("input_values", "f", ["n", "t"]), mask), [1])
    frames = b.op("Conv", wave, random(6, 1, 400), strides=[200])
    path = saved(b.to_model([frames]), tmp_path / "sound.onnx")
    (expected,) = run_stock(path, input_values=x, attention_mask=np.ones(x.shape, np.int64))
    got = embedded(path, (x, np.arange(12) % 2), x)
    np.testing.assert_allclose(got, unit(expected.mean(2)), atol=1e-5)
    assert inspect_backbone(path, path, None, 32, None)["sizes"] == [32, 16000]


@pytest.mark.parametrize("constant", [np.ones((1, 4, 4), bool), np.ones((1, 4, 4), "f")])
def test_layers_that_each_select_from_one_mask_are_blocks(encoder, constant):
    model = read_model(encoder)
    nodes = list(model.graph.node)
    sums = [nodes[i - 1] for i, node in enumerate(nodes) if node.op_type == "Softmax"]
    bias, copies = sums[0].input[1], []
    model.graph.initializer.append(onnx.numpy_helper.from_array(constant, "pattern"))
    for number, node in enumerate(sums):
        node.input[1] = f"own{number}"
        copies.append(helper.make_node("Where", ["shared", bias, bias], [f"own{number}"]))
    shared = [
        helper.make_node("Cast", [bias], ["flags"], to=model.graph.initializer[-1].data_type),
        helper.make_node("Equal", ["flags", "pattern"], ["shared"]),
    ]
    ordered = []
    for node in nodes:
        ordered += [copies.pop(0)] if node in sums else []
        ordered += [node, *(shared if bias in node.output else [])]
    graph = model.graph
    changed = helper.make_graph(ordered, "g", graph.input, graph.output, graph.initializer)
    model = helper.make_model(changed, opset_imports=model.opset_import)
    assert {name.split(".")[0] for name in choose_adaptation(model, "last", (), 0)[0]} == {"layer1"}
