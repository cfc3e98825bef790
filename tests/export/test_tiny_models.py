"""Converts tiny random models, and compares arctune's embeddings with their libraries'.

These need the export extra, and run only when named: `pytest tests/export`.
"""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
import transformers as tf
from PIL import Image

import arctune
from arctune import InputError
from arctune.data.pretrained import REFUSED
from arctune.importers.pretrained import __main__ as worker
from arctune.importers.pretrained import conversion, samples, tracing
from arctune.importers.pretrained.network import Network
from arctune.train.inspection import inspect_backbone

WORDS = ["[PAD]", "[UNK]", "[CLS]", "red", "green", "blue", "card", "fee", "[MASK]", "[SEP]"]
TEXTS = [" ".join(np.random.default_rng(n).choice(WORDS[3:8], 1 + n)) for n in range(8)]
LABELS = ["a", "b"] * 4
LAYERS = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
LAYERS |= {"intermediate_size": 64}
TEXT = LAYERS | {"vocab_size": len(WORDS), "max_position_embeddings": 40}
IMAGE = LAYERS | {"image_size": 32, "patch_size": 8}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.setenv("ARCTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    with Path("texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(TEXTS, LABELS, strict=True)])
    for n in range(8):
        path = Path("photos", "ab"[n // 4], f"{n}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(n).integers(0, 256, (4, 5, 3), np.uint8)
        Image.fromarray(pixels).resize((50 + n, 40)).save(path)
    with torch.no_grad():
        yield


def photos():
    return [Image.open(path) for path in sorted(Path("photos").glob("*/*"))]


def shaken(model):
    """Fresh norms and biases are all alike, as no trained model's are."""
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight) * 0.05)
    return model.eval()


def saved(model, *others):
    for part in (shaken(model), *others):
        part.save_pretrained("source")
    return model


def tokenizer():
    return tf.BertTokenizer({word: n for n, word in enumerate(WORDS)})


def tokens():
    found = (tokenizer()(text, return_token_type_ids=False, return_tensors="pt") for text in TEXTS)
    return list(found)


def convert():
    """In this process, which has imported the libraries already."""
    Path("out").mkdir()
    conversion.convert(Path("source"), Path("out"))
    graph = onnx.load("out/model.onnx").graph
    return [value.name for value in graph.output]


def assert_embeds(data, expected, backbone="out"):
    train = (data, LABELS) if isinstance(data, np.ndarray) else data
    arctune.finetune(train, "m.onnx", backbone=backbone, tune="head", epochs=0)
    got = np.stack([found.embedding for found in arctune.Classifier("m.onnx").stream(data)])
    expected = torch.cat(list(expected)).flatten(1).numpy()
    got, expected = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (got, expected))
    assert np.ptp(expected, axis=0).max() > 1e-2, "the model ignores its input"
    np.testing.assert_allclose(got, expected, atol=2e-4)


def assert_trains(data):
    found = inspect_backbone(Path("out/model.onnx"), "out", None, 2, None)
    assert not found["missing_rules"] and len(found["choices"]) >= 4  # a block, after a stem
    before = {t.name: t.raw_data for t in onnx.load("out/model.onnx").graph.initializer}
    changed = {}
    for tune in ("last", "lora", "all"):
        arctune.finetune(data, "m.onnx", backbone="out", tune=tune, epochs=2, validation=0)
        after = {t.name: t.raw_data for t in onnx.load("m.onnx").graph.initializer}
        changed[tune] = {name for name in before if after.get(name, before[name]) != before[name]}
    assert changed["last"] and changed["last"] < changed["all"] and changed["lora"]


def test_a_text_model_loses_its_head_and_its_untrained_pooler():
    model = saved(tf.BertForMaskedLM(tf.BertConfig(**TEXT)), tokenizer())
    assert convert() == ["last_hidden_state"]
    assert_embeds("texts.csv", (model.bert(**x).last_hidden_state.mean(1) for x in tokens()))
    assert_trains("texts.csv")
    written = Path("out/model.onnx").read_bytes()
    assert b"encoder.layer.0.output.dense/MatMul" in written and b"site-packages" not in written


def test_an_encoder_decoder_gives_its_encoder():
    config = tf.T5Config(vocab_size=len(WORDS), d_model=48, d_kv=24, d_ff=64, num_layers=1)
    model = saved(tf.T5ForConditionalGeneration(config), tokenizer())
    convert()
    assert_embeds("texts.csv", (model.encoder(**x).last_hidden_state.mean(1) for x in tokens()))


def test_an_early_sentence_transformer_with_pickled_weights():
    model, dense = shaken(tf.BertModel(tf.BertConfig(**TEXT))), torch.nn.Linear(48, 8)
    folders = {"Transformer": "0_Transformer", "Pooling": "1_Pooling", "Dense": "2_Dense"}
    model.config.save_pretrained("source/0_Transformer")
    Path("source/0_Transformer/vocab.txt").write_text("\n".join(WORDS))
    modules = [{"type": f"sentence_transformers.models.{k}", "path": v} for k, v in folders.items()]
    settings = {
        "modules.json": modules,
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
    }
    for name, value in settings.items():
        Path("source", name).parent.mkdir(exist_ok=True)
        Path("source", name).write_text(json.dumps(value))
    torch.save(model.state_dict(), "source/0_Transformer/pytorch_model.bin")
    torch.save(dense.state_dict(prefix="linear."), "source/2_Dense/pytorch_model.bin")
    # The real worker, from a process that must not load PyTorch itself.
    script = (
        "import sys; from arctune.cli import main;"
        "assert main(['convert', 'source', '--out', 'out']) == 0 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    expected = [dense(model(**x).last_hidden_state[:, 0]).tanh() for x in tokens()]
    assert_embeds("texts.csv", expected)
    assert_embeds("texts.csv", expected, backbone="source")


def test_a_vision_transformer_gives_its_class_token():
    processor = tf.ViTImageProcessorPil(size={"height": 32, "width": 32})
    model = saved(tf.ViTForImageClassification(tf.ViTConfig(**IMAGE)), processor)
    assert convert() == ["last_hidden_state"]
    states = model.vit(**processor(photos(), return_tensors="pt")).last_hidden_state
    assert_embeds("photos", [states[:, 0]])


def test_positions_for_a_larger_image_train():
    processor = tf.BitImageProcessorPil(size={"shortest_edge": 36}, crop_size=32)
    model = saved(tf.Dinov2Model(tf.Dinov2Config(**IMAGE | {"image_size": 160})), processor)
    convert()
    assert_embeds("photos", [model(**processor(photos(), return_tensors="pt")).pooler_output])
    assert_trains("photos")


def test_a_timm_convolutional_network_takes_any_size():
    model = shaken(timm.create_model("test_resnet"))
    timm.models._hub.save_for_hf(model, "source", safe_serialization=True)
    convert()
    assert onnx.load("out/model.onnx").graph.input[0].type.tensor_type.shape.dim[2].dim_param
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    model.reset_classifier(0)
    assert_embeds("photos", (model(transform(photo)[None]) for photo in photos()))
    assert_trains("photos")


def test_clip_embeds_images_and_texts():
    text = TEXT | {"eos_token_id": len(WORDS) - 1, "bos_token_id": 2, "pad_token_id": 0}
    processor = tf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    config = tf.CLIPConfig(text_config=text, vision_config=IMAGE, projection_dim=16)
    model = saved(tf.CLIPModel(config), processor, tokenizer())
    assert convert() == ["image_embeds", "text_embeds"]
    pixels = processor(photos(), return_tensors="pt")
    assert_embeds("photos", [model.get_image_features(**pixels).pooler_output])
    assert_embeds("texts.csv", (model.get_text_features(**x).pooler_output for x in tokens()))


def test_siglip_gives_its_image_half():
    processor = tf.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    config = tf.SiglipConfig(text_config=TEXT, vision_config=IMAGE)
    model = saved(tf.SiglipModel(config), processor)
    assert convert() == ["image_embeds"]
    pixels = processor(photos(), return_tensors="pt")
    assert_embeds("photos", [model.get_image_features(**pixels).pooler_output])


@pytest.mark.parametrize("head", ["CTC", "XVector"])
def test_a_waveform_model_keeps_only_a_head_that_embeds(head):
    front = {"conv_dim": (16, 16), "conv_stride": (8, 8), "conv_kernel": (16, 8)}
    config = tf.Wav2Vec2Config(
        **LAYERS, **front, num_conv_pos_embeddings=8, tdnn_dim=(16,) * 5, xvector_output_dim=16
    )
    model = getattr(tf, f"Wav2Vec2For{head}")(config)
    # From transformers' small weights, an x-vector is its biases, and clips differ by rounding.
    for weight in (w for w in model.parameters() if w.ndim > 1):
        torch.nn.init.kaiming_normal_(weight)
    saved(model, tf.Wav2Vec2FeatureExtractor())
    assert convert() == ["last_hidden_state" if head == "CTC" else "embeddings"]
    clips = torch.sin(torch.outer(torch.linspace(0.1, 2, 8), torch.arange(3000)))
    own = model.wav2vec2(clips)[0].mean(1) if head == "CTC" else model(clips).embeddings
    assert_embeds(clips.numpy(), [own])
    if head == "XVector":  # which holds the other's encoder
        assert_trains((clips.numpy(), LABELS))


def test_missing_weights_are_not_made_up():
    saved(tf.BertModel(tf.BertConfig(**TEXT)))
    weights = safetensors.torch.load_file("source/model.safetensors")
    del weights["encoder.layer.0.output.dense.bias"]
    safetensors.torch.save_file(weights, "source/fewer", {"format": "pt"})
    Path("source/fewer").replace("source/model.safetensors")
    with pytest.raises(InputError, match=r"lacks .* encoder\.layer\.0\.output\.dense\.bias"):
        convert()


def test_a_pickle_is_not_run(capsys):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(Path("ran").absolute()),)

    tf.BertConfig(**TEXT).save_pretrained("source")
    torch.save({"weight": MakesFolder()}, "source/pytorch_model.bin")
    assert worker.main("source", "out") == REFUSED
    assert "holds more than tensors" in capsys.readouterr().out and not Path("ran").exists()


def test_a_trace_that_holds_only_at_its_own_sizes_is_refused():
    def run(inputs):
        x = inputs["input_ids"].float()
        return {"y": x + (11 if torch.compiler.is_exporting() else x.shape[1])}

    inputs = samples.texts(tf.BertConfig(**TEXT))
    with pytest.raises(InputError, match="y differs from the original's"):
        tracing.export(Network(torch.nn.Module(), run, [inputs]), Path("m.onnx"))
