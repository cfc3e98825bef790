"""Tokenizers, backbones' files, and the record that an exported model keeps."""

import json
import sys
from fnmatch import fnmatch
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from arctune.data import (
    PreprocessOptions,
    backbone_kind,
    find_backbone,
    load_preprocessor,
    make_preprocessor,
    open_dataset,
)
from arctune.errors import InputError, SetupError

tokenizers = pytest.importorskip("tokenizers", reason="needs the text extra")

TEXTS = open_dataset(["a b c a", "c"], labelled=False)
TOKENIZER = (
    '{"version":"1.0","added_tokens":[],"pre_tokenizer":{"type":"Whitespace"},'
    '"model":{"type":"WordLevel","vocab":{"a":0,"<pad>":1,"b":2,"c":3},"unk_token":"a"}}'
)


def model(*names, shape=("n", "t"), dtype=TensorProto.INT64, **metadata):
    inputs = [helper.make_tensor_value_info(name, dtype, shape) for name in names]
    result = helper.make_model(helper.make_graph([], "g", inputs, inputs))
    helper.set_model_props(result, metadata)
    return result


def lists(feeds):
    return {name: value.tolist() for name, value in feeds.items()}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "onnx").mkdir()
    (tmp_path / "tokenizer.json").write_text(TOKENIZER, "utf-8-sig")
    for name in ("model.onnx", "model_quantized.onnx"):
        onnx.save(model("input_ids"), tmp_path / "onnx" / name)
    return tmp_path


def test_each_input_is_filled_by_its_role_and_the_record_rebuilds_it(folder):
    network = model("token_type_ids", "attention_mask", "input_ids", "position_ids")
    made = make_preprocessor(network, TEXTS, backbone=find_backbone(folder))
    expected = {
        "input_ids": [[0, 2, 3, 0], [3, 1, 1, 1]],
        "attention_mask": [[1, 1, 1, 1], [1, 0, 0, 0]],
        "token_type_ids": [[0] * 4] * 2,
        "position_ids": [[0, 1, 2, 3]] * 2,
    }
    assert backbone_kind(network) == "text" and made.lengths(TEXTS).tolist() == [4, 1]
    assert lists(made.feeds(TEXTS, [0, 1])) == expected
    assert lists(load_preprocessor(model("x", **made.metadata())).feeds(TEXTS, [0, 1])) == expected


def test_lengths_that_are_fixed_or_limited(folder):
    fixed = make_preprocessor(
        model("x", shape=(1, 3), dtype=TensorProto.INT32), TEXTS, backbone=folder
    )
    feeds = fixed.feeds(TEXTS, [1, 0])
    assert lists(feeds) == {"x": [[3, 1, 1], [0, 2, 3]]} and feeds["x"].dtype == np.int32
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 2}')
    assert make_preprocessor(model("x"), TEXTS, backbone=folder).lengths(TEXTS).tolist() == [2, 1]
    with pytest.raises(InputError, match="from 1 to 2, not 3"):
        make_preprocessor(
            model("x"), TEXTS, backbone=folder, options=PreprocessOptions(max_length=3)
        )


def test_what_is_missing_or_mismatched_is_named(folder, monkeypatch):
    with pytest.raises(InputError, match="give a --backbone"):
        make_preprocessor(None, TEXTS)
    with pytest.raises(InputError, match="--tokenizer"):
        make_preprocessor(model("input_ids"), TEXTS)
    with pytest.raises(InputError, match="expected integer input_ids"):
        make_preprocessor(model("x", dtype=TensorProto.FLOAT), TEXTS, backbone=folder)
    small = model("input_ids")
    small.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((3, 2)), "table"))
    small.graph.node.append(helper.make_node("Gather", ["table", "input_ids"], ["y"]))
    with pytest.raises(InputError, match="belongs to another model"):
        make_preprocessor(small, TEXTS, backbone=folder)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(SetupError, match=r"pip install 'tokenizers>=.*' 'huggingface_hub>="):
        make_preprocessor(model("input_ids"), TEXTS, backbone=folder)


def test_a_hub_id_fetches_the_model_its_data_and_its_tokenizer(folder, monkeypatch):
    fetched, cache = set(), folder / "cache"
    files = ["onnx/model_quantized.onnx", "onnx/model.onnx", "onnx/model.onnx_data"]

    def snapshot_download(repository, allow_patterns, tqdm_class):
        for name in [*files, "tokenizer.json", "model.safetensors"]:
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                fetched.add(name)
                (cache / name).parent.mkdir(parents=True, exist_ok=True)
                (cache / name).write_text(TOKENIZER)
        return cache

    hub = SimpleNamespace(snapshot_download=snapshot_download, list_repo_files=lambda _: files)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert find_backbone("owner/name") == cache / "onnx" / "model.onnx"
    make_preprocessor(model("input_ids"), TEXTS, backbone="owner/name")
    assert fetched == {"onnx/model.onnx_data", "onnx/model.onnx", "tokenizer.json"}
    assert find_backbone("owner/name/" + files[0]) == cache / files[0]
    files[:], cache = ["encoder.onnx"], folder / "other"
    assert find_backbone("owner/other") == cache / "encoder.onnx"
    with pytest.raises(InputError, match="is not a file, a folder or"):
        find_backbone("models/missing.onnx")


@pytest.mark.parametrize(
    ("files", "length"),
    [
        ({}, 16),
        ({"tokenizer_config": {"model_max_length": 1e30}}, 16),
        ({"tokenizer_config": {"model_max_length": 8192}}, 8192),
        (
            {
                "sentence_bert_config": {"max_seq_length": 64},
                "tokenizer_config": {"model_max_length": 99},
            },
            64,
        ),
        (
            {
                "sentence_bert_config": {"max_seq_length": 64},
                "config": {"max_position_embeddings": 40},
            },
            40,
        ),
        (
            {
                "tokenizer_config": {"model_max_length": 64},
                "config": {"max_position_embeddings": 40, "model_type": "mpnet"},
            },
            38,
        ),
    ],
    ids=str,
)
def test_the_length_is_the_publishers_within_the_models_positions(folder, files, length):
    cut = {"max_length": 16, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    for name, settings in {
        "tokenizer": json.loads(TOKENIZER) | {"truncation": cut},
        **files,
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    assert make_preprocessor(model("input_ids"), TEXTS, backbone=folder).max_length == length


def test_a_prompt_lower_case_and_shifted_positions_are_recorded(folder):
    def made(**options):
        network = model("input_ids", "position_ids")
        options = PreprocessOptions(**options)
        return make_preprocessor(network, texts, backbone=folder, options=options).metadata()

    def fed(metadata):
        return lists(load_preprocessor(model("x", **metadata)).feeds(texts, [0]))

    texts = open_dataset(["C"], labelled=False)
    assert json.loads(made()["preprocessing"])["version"] == 1
    prompts = {"prompts": {"query": "b ", "other": "a "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    (folder / "config.json").write_text('{"model_type": "roberta"}')
    assert json.loads(made()["preprocessing"])["version"] == 2
    assert fed(made()) == {"input_ids": [[2, 3]], "position_ids": [[2, 3]]}
    assert fed(made(prefix="c a "))["input_ids"] == [[3, 0, 3]]
    assert fed(made(prefix=""))["input_ids"] == [[3]]
    with pytest.raises(InputError, match="leaves no room"):
        made(prefix="c a ", max_length=2)


def test_format_2_of_the_record_still_opens():
    text = (
        '{"version": 2, "kind": "text", "inputs": {"at": {"role": "positions", "dtype": "int64"}}, '
        '"max_length": 3, "fixed_length": false, "pad_id": 1, "prefix": "b ", "first_position": 2}'
    )
    loaded = load_preprocessor(model("at", preprocessing=text, tokenizer=TOKENIZER))
    assert lists(loaded.feeds(TEXTS, [1])) == {"at": [[2, 3]]}
    features = (
        '{"version": 2, "kind": "features", "input": "x", "dtype": "float32", "shape": [null, 1], '
        '"columns": [], "masks": {"mask": "int64"}, "counts": {"length": "int32"}}'
    )
    rows = open_dataset(np.ones((1, 2, 1)), labelled=False)
    feeds = lists(load_preprocessor(model("x", preprocessing=features)).feeds(rows, [0]))
    assert feeds == {"x": [[[1], [1]]], "mask": [[1, 1]], "length": [2]}


def test_format_1_of_the_record_still_opens(tmp_path):
    """These strings are what released models hold. They must never change."""
    text = (
        '{"version": 1, "kind": "text", "inputs": {"ids": {"role": "ids", "dtype": "int64"}}, '
        '"max_length": 3, "fixed_length": false, "pad_id": 1}'
    )
    loaded = load_preprocessor(model("ids", preprocessing=text, tokenizer=TOKENIZER))
    assert lists(loaded.feeds(TEXTS, [0, 1])) == {"ids": [[0, 2, 3], [3, 1, 1]]}

    features = (
        '{"version": 1, "kind": "features", "input": "x", "dtype": "float32", "shape": [2], '
        '"columns": ["a", "b"]}'
    )
    (tmp_path / "rows.csv").write_text("b,a\n2,1\n")
    rows = open_dataset(tmp_path / "rows.csv", labelled=False)
    assert lists(load_preprocessor(model("x", preprocessing=features)).feeds(rows, [0])) == {
        "x": [[1, 2]]
    }

    images = (
        '{"version": 1, "kind": "images", "input": "x", "dtype": "float32", "layout": "NCHW", '
        '"height": 1, "width": 2, "channels": "grey", "fit": "stretch", "crop_fraction": 1.0, '
        '"resample": "bilinear", "mean": [0.5], "std": [0.5]}'
    )
    (tmp_path / "a.pgm").write_bytes(b"P5 2 1 255 \x00\xff")
    image = open_dataset(tmp_path / "a.pgm", labelled=False)
    loaded = load_preprocessor(model("x", preprocessing=images))
    assert lists(loaded.feeds(image, [0])) == {"x": [[[[-1, 1]]]]}

    with pytest.raises(InputError, match="upgrade arctune"):
        load_preprocessor(model("x", preprocessing=images.replace('sion": 1', 'sion": 4')))
