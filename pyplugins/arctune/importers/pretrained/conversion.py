"""From a publisher's folder to one that holds model.onnx and its preprocessing."""

import importlib
import json
import shutil
from importlib import metadata
from pathlib import Path

import safetensors.torch
import torch

from arctune.data import pretrained, sentence_files
from arctune.data.backbones import ModelFiles
from arctune.errors import InputError, SetupError
from arctune.importers.pretrained import tracing
from arctune.importers.pretrained.network import summary
from arctune.model.publisher import WEIGHTS_FILE


def convert(source: Path, out: Path) -> None:
    encoder = pretrained.encoder_folder(source)
    library = str(pretrained.library(encoder))
    try:
        loader = importlib.import_module(f"{__package__}.{library}_models")
    except Exception as error:  # a torchvision for another torch raises RuntimeError
        raise SetupError(f"{library} does not load ({summary(error)})") from error
    with torch.no_grad():
        network = loader.load(encoder)
        if "input_ids" in network.inputs[0].traced:
            _write_tokenizer(encoder, out)
        _copy_settings(source, encoder, out)
        largest = tracing.export(network, out / pretrained.MODEL_FILE)
    versions = {name: metadata.version(name) for name in ("torch", "onnxscript", library)}
    record = {"libraries": versions, "largest_error": largest}
    (out / pretrained.RECORD_FILE).write_text(json.dumps(record))


def _write_tokenizer(encoder: Path, out: Path) -> None:
    """The tokenizer as transformers builds it, which its settings can make differ from the file."""
    import transformers

    # Given no vocabulary, transformers makes a tokenizer that knows no words.
    if not any(any(encoder.glob(pattern)) for pattern in pretrained.VOCABULARIES):
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        encoder, local_files_only=True, trust_remote_code=False
    )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"its {type(tokenizer).__name__} cannot be written as a tokenizer.json")
    (out / "tokenizer.json").write_bytes(tokenizer.backend_tokenizer.to_str().encode())


def _copy_settings(source: Path, encoder: Path, out: Path) -> None:
    """The encoder's go to the top, and those of sentence-transformers' modules to their folders."""
    folders = {source: out} | {encoder: out}
    for module in sentence_files.modules(ModelFiles(source))[1:]:
        folders[source / module.folder] = out / module.folder
    for folder, target in folders.items():
        target.mkdir(parents=True, exist_ok=True)
        for file in (file for pattern in pretrained.SETTINGS for file in folder.glob(pattern)):
            shutil.copyfile(file, target / file.name)
        if target == out:
            continue
        if (folder / WEIGHTS_FILE).is_file():
            shutil.copyfile(folder / WEIGHTS_FILE, target / WEIGHTS_FILE)
        elif (pickled := folder / "pytorch_model.bin").is_file():
            weights = torch.load(pickled, map_location="cpu", weights_only=True)
            (target / WEIGHTS_FILE).write_bytes(safetensors.torch.save(weights))
