"""The backbones: as PyTorch modules for the peers, and as ONNX folders for arctune."""

import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

# name -> its PyTorch checkpoint on the hub
CHECKPOINTS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "resnet18": "timm/resnet18.a1_in1k",
    "dinov2": "facebook/dinov2-small",
}
PUBLISHED_ONNX = {"minilm": "Xenova/all-MiniLM-L6-v2"}


def download(name: str) -> Path:
    patterns = ["*config.json", "tokenizer.json", "model.safetensors"]
    return Path(snapshot_download(CHECKPOINTS[name], allow_patterns=patterns))


def load(folder: Path) -> torch.nn.Module:
    """The checkpoint of timm or transformers in `folder`, with no classifier."""
    if "pretrained_cfg" in json.loads((folder / "config.json").read_text()):
        import timm

        return timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    from transformers import AutoModel

    return AutoModel.from_pretrained(folder).eval()


def export(folder: Path, out: Path) -> None:
    """Writes the image model in `folder` to `out`/model.onnx, beside its publisher's settings."""
    model = load(folder)
    from_timm = hasattr(model, "pretrained_cfg")
    out.mkdir(parents=True, exist_ok=True)
    for settings in folder.glob("*config.json"):
        shutil.copyfile(settings, out / settings.name)
    # timm's ResNet takes any size. A ViT's position embeddings are resized for one.
    sides = {2: "height", 3: "width"} if from_timm else {}
    torch.onnx.export(
        model,
        (torch.zeros(2, 3, 224, 224),),
        out / "model.onnx",
        input_names=["pixel_values"],
        output_names=["features"] if from_timm else ["last_hidden_state", "pooler_output"],
        dynamic_shapes=[{0: "batch", **sides}],
        opset_version=18,
        external_data=False,
        verbose=False,
    )
