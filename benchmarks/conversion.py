"""Compares converted backbones with their own libraries, on real photos, texts and clips.

arctune's embedding is that of an exported model with no projection, so it has passed through
arctune's decoding, preprocessing, batching and pooling. The library gets one input at a time,
through its own preprocessing. Needs the export extra and sentence-transformers.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import arctune
from arctune.data import open_dataset

LEAST_COSINE = 0.999
Embed = Callable[[Any], Any]


def photo(path: str) -> Any:
    from PIL import Image

    return Image.open(path).convert("RGB")


def with_timm(name: str) -> Embed:
    import timm

    model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return lambda path: model(transform(photo(path))[None])


def image_outputs(name: str, choose: Embed) -> Embed:
    model = transformers.AutoModel.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    return lambda path: choose(model(**processor(photo(path), return_tensors="pt")))


def pooler(name: str) -> Embed:
    return image_outputs(name, lambda outputs: outputs.pooler_output)


def class_token(name: str) -> Embed:
    return image_outputs(name, lambda outputs: outputs.last_hidden_state[:, 0])


def with_sentence_transformers(name: str) -> Embed:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu").encode


def encoder(name: str) -> Any:
    model = transformers.AutoModel.from_pretrained(name)
    return model.get_encoder() if model.config.is_encoder_decoder else model


def mean_token(name: str) -> Embed:
    model, tokenizer = encoder(name), transformers.AutoTokenizer.from_pretrained(name)
    return lambda text: model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1)


def mean_frame(name: str) -> Embed:
    import soundfile
    import soxr

    model, extractor = encoder(name), transformers.AutoFeatureExtractor.from_pretrained(name)

    def embed(path: str) -> torch.Tensor:
        rate = extractor.sampling_rate
        samples = soxr.resample(*soundfile.read(path, dtype="float32"), rate)
        inputs = extractor(samples, sampling_rate=rate, return_tensors="pt")
        return model(**inputs).last_hidden_state.mean(1)

    return embed


# id -> the flag that gives its data, and its library's embedding
BACKBONES: dict[str, tuple[str, Callable[[str], Embed]]] = {
    "facebook/dinov2-small": ("photos", pooler),
    "timm/resnet18.a1_in1k": ("photos", with_timm),
    "microsoft/resnet-50": ("photos", pooler),
    "google/vit-base-patch16-224": ("photos", class_token),
    "sentence-transformers/all-MiniLM-L6-v2": ("texts", with_sentence_transformers),
    "intfloat/e5-small-v2": ("texts", with_sentence_transformers),
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": (
        "texts",
        with_sentence_transformers,
    ),
    "distilbert/distilbert-base-uncased": ("texts", mean_token),
    "facebook/wav2vec2-base-960h": ("clips", mean_frame),
    "openai/whisper-tiny": ("clips", mean_frame),
}


def cosines(name: str, source: str, rows: int) -> np.ndarray:
    whole = open_dataset(source)
    data = whole.subset(np.sort(np.random.default_rng(0).permutation(len(whole))[:rows]))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        two = whole.subset(np.unique(whole.labels, return_index=True)[1][:2])
        arctune.finetune(two, path, backbone=name, tune="head", epochs=0)
        ours = np.stack([found.embedding for found in arctune.Classifier(path).stream(data)])
    with torch.no_grad():
        embed = BACKBONES[name][1](name)
        theirs = np.stack([np.asarray(embed(x)).ravel() for x in data.inputs(slice(None))])
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return (ours * theirs).sum(1) / lengths


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--photos", help="a folder of images by class")
    add("--texts", help="a table of labelled texts")
    add("--clips", help="a folder of mono sound files by class")
    add("--rows", type=int, default=8, help="how many are drawn from each")
    add("--only", nargs="+", choices=BACKBONES, default=BACKBONES, metavar="ID")
    args = parser.parse_args()
    worst = []
    for name in args.only:
        if source := getattr(args, BACKBONES[name][0]):
            worst.append(cosines(name, source, args.rows).min())
            print(f"{name}: lowest cosine {worst[-1]:.6f}", flush=True)
    if not worst:
        parser.error("give --photos, --texts or --clips")
    return 0 if all(cosine >= LEAST_COSINE for cosine in worst) else 1


if __name__ == "__main__":
    sys.exit(main())
