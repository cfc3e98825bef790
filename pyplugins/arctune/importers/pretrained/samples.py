"""Seeded inputs to trace and check a model with."""

from typing import Any

import numpy as np
import torch

from arctune.importers.pretrained.network import Inputs

_LONG_TEXT = 300  # past the usual windows of local attention, and buckets of relative positions


def _noise(*shape: int) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32))


def texts(config: Any) -> Inputs:
    """Rows of unequal lengths, padded on the right."""
    pad = getattr(config, "pad_token_id", None) or 0
    # RoBERTa's kin lose two positions to an offset. XLNet writes -1 for no limit.
    positions = getattr(config, "max_position_embeddings", None) or -1
    longest = min(positions - 2, _LONG_TEXT) if positions > 0 else _LONG_TEXT
    # CLIP's embedding is that of the end token, which its early settings give as the highest.
    end = getattr(config, "eos_token_id", None)
    end = end if isinstance(end, int) and 2 < end < config.vocab_size else config.vocab_size - 1

    def batch(*lengths: int) -> dict[str, torch.Tensor]:
        counts = np.minimum(lengths, longest)
        mask = np.arange(counts.max()) < counts[:, None]
        ids = np.random.default_rng(lengths).integers(3, config.vocab_size - 1, mask.shape)
        ids[np.arange(len(counts)), counts - 1] = end
        ids = np.where(mask, ids, pad)
        return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask).long()}

    axes = {0: "batch", 1: "tokens"}
    checked = [batch(5, 23, 14), batch(3), batch(_LONG_TEXT)]
    return Inputs(batch(11, 7), checked, {"input_ids": axes, "attention_mask": axes})


def images(channels: int, height: int, width: int, any_size: bool) -> list[Inputs]:
    def batch(rows: int, more_height: int = 0, more_width: int = 0) -> dict[str, torch.Tensor]:
        return {"pixel_values": _noise(rows, channels, height + more_height, width + more_width)}

    fixed = Inputs(batch(2), [batch(3), batch(1)], {"pixel_values": {0: "batch"}})
    # Odd sides show padding that was worked out for the traced size.
    checked = [batch(3), batch(1, 37, 64), batch(1, -(height // 3), -(width // 4))]
    free = Inputs(batch(2), checked, {"pixel_values": {0: "batch", 2: "height", 3: "width"}})
    return [free, fixed] if any_size else [fixed]


def sounds(extractor: Any, name: str) -> Inputs:
    """What the publisher's extractor makes of clips. Axes that follow their length are free."""

    def batch(rows: int, seconds: float) -> dict[str, torch.Tensor]:
        rate = extractor.sampling_rate
        clips = list(_noise(rows, int(seconds * rate)).numpy() / 10)
        return {name: extractor(clips, sampling_rate=rate, return_tensors="pt")[name].float()}

    traced, checked = batch(2, 1), [batch(3, 0.613), batch(1, 2.5)]
    sizes = enumerate(zip(traced[name].shape, checked[0][name].shape, strict=True))
    axes = {axis: "length" if axis else "batch" for axis, (a, b) in sizes if a != b}
    return Inputs(traced, checked, {name: axes})


def side_by_side(pictures: Inputs, words: Inputs) -> Inputs:
    """For two towers, whose batches have nothing to do with each other."""
    checked = [pictures.checked[i % len(pictures.checked)] | b for i, b in enumerate(words.checked)]
    axes = {name: free | {0: "images"} for name, free in pictures.axes.items()}
    return Inputs(pictures.traced | words.traced, checked, axes | words.axes)
