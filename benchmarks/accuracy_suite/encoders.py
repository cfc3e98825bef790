"""Texts and images, held on the device, and their unit embeddings in PyTorch."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from torch.nn import functional

IMAGENET = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]  # mean, standard deviation


class Texts:
    def __init__(self, texts: list[str], checkpoint: Path, device: str) -> None:
        tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        tokenizer.enable_padding()
        encoded = tokenizer.encode_batch(texts)
        self.ids = torch.tensor([one.ids for one in encoded], device=device)
        self.mask = torch.tensor([one.attention_mask for one in encoded], device=device)
        self.lengths = self.mask.sum(1).cpu()

    def __len__(self) -> int:
        return len(self.ids)

    def embed(self, model: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
        longest = int(self.lengths[rows].max())
        ids, mask = self.ids[rows, :longest], self.mask[rows, :longest]
        tokens = model(input_ids=ids, attention_mask=mask).last_hidden_state
        return functional.normalize((tokens * mask[..., None]).sum(1))


class Images:
    def __init__(self, files: list[str], side: int, device: str) -> None:
        def read(file: str) -> np.ndarray:
            with Image.open(file) as image:
                return np.asarray(image.convert("RGB").resize((side, side), Image.BICUBIC))

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            self.pixels = torch.from_numpy(np.stack(list(pool.map(read, files)))).to(device)
        self.mean, self.deviation = torch.tensor(IMAGENET, device=device)[..., None, None]
        self.augment = False

    def __len__(self) -> int:
        return len(self.pixels)

    def embed(self, model: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
        pixels = self.pixels[rows].permute(0, 3, 1, 2) / 255
        if self.augment:
            pixels = augmented(pixels)
        found = model((pixels - self.mean) / self.deviation)
        return functional.normalize(found if torch.is_tensor(found) else found.pooler_output)


def augmented(pixels: torch.Tensor) -> torch.Tensor:
    """A crop of 30 to 100% of the area, from 3:4 to 4:3; a flip; brightness within 25%."""

    def uniform(low: float, high: float) -> torch.Tensor:
        return pixels.new_empty(len(pixels)).uniform_(low, high)

    area, aspect = uniform(0.3, 1), uniform(math.log(3 / 4), math.log(4 / 3)).exp()
    width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
    maps = pixels.new_zeros(len(pixels), 2, 3)
    maps[:, 0, 0] = width.copysign(uniform(-1, 1))
    maps[:, 1, 1] = height
    maps[:, 0, 2] = (1 - width) * uniform(-1, 1)
    maps[:, 1, 2] = (1 - height) * uniform(-1, 1)
    grid = functional.affine_grid(maps, list(pixels.shape), align_corners=False)
    crops = functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
    return (crops * uniform(0.75, 1.25)[:, None, None, None]).clamp(0, 1)


@torch.no_grad()
def embed_all(model: torch.nn.Module, inputs: Texts | Images) -> np.ndarray:
    batches = torch.arange(len(inputs)).split(128)
    return torch.cat([inputs.embed(model, rows) for rows in batches]).cpu().numpy()
