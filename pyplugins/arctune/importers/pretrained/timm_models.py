"""timm's image models."""

from pathlib import Path

import timm
import torch

from arctune.importers.pretrained import samples
from arctune.importers.pretrained.network import Network


def load(folder: Path) -> Network:
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()

    def run(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        states = model.forward_features(inputs["pixel_values"])
        return {"image_embeds": model.forward_head(states), "last_hidden_state": states}

    settings = model.pretrained_cfg
    channels, height, width = settings["input_size"]
    any_size = not settings.get("fixed_input_size")
    return Network(model, run, samples.images(channels, height, width, any_size))
