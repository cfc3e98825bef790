"""transformers' models, without their heads and decoders."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from arctune.data.backbones import ModelFiles
from arctune.data.modalities.image_configs import published_settings
from arctune.errors import InputError
from arctune.importers.pretrained import samples
from arctune.importers.pretrained.network import Inputs, Network

LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
# Classes whose head makes the embedding, and those that AutoModel does not know.
_OWN_CLASSES = ("WithProjection", "ForXVector", "EncoderDecoderModel")
_OUTPUTS = ("embeddings", "image_embeds", "text_embeds", "last_hidden_state", "pooler_output")

Tensors = dict[str, torch.Tensor]


def load(folder: Path) -> Network:
    config = transformers.AutoConfig.from_pretrained(folder, **LOCAL)
    name = next(iter(config.architectures or ()), "")
    kind = getattr(transformers, name) if name.endswith(_OWN_CLASSES) else transformers.AutoModel
    model, loading = kind.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",  # plain products and a softmax, which have gradient rules
        weights_only=True,
        output_loading_info=True,
        **LOCAL,
    )
    # transformers fills absent weights with random numbers. NaN shows which outputs they reach.
    weights, missing = model.eval().state_dict(), sorted(loading["missing_keys"])
    for key in missing:
        if key in weights and weights[key].is_floating_point():
            weights[key].fill_(torch.nan)

    if hasattr(model, "get_image_features") and hasattr(model, "get_text_features"):
        network = _towers(model, folder)
    else:
        network = _encoder(model.get_encoder() if config.is_encoder_decoder else model, folder)
    outputs = network.run(network.inputs[-1].traced)
    trained = [name for name, values in outputs.items() if values.isfinite().all()]
    if not trained:
        lacks = f"it lacks {len(missing)} weights of {type(model).__name__}, such as "
        raise InputError(lacks + missing[0] if missing else "it gives no finite hidden states")

    def run(inputs: Tensors) -> Tensors:
        return {name: values for name, values in network.run(inputs).items() if name in trained}

    return replace(network, run=run)


def _encoder(model: Any, folder: Path) -> Network:
    parameters = inspect.signature(model.forward).parameters
    main = next(iter(parameters))
    if main == "input_ids" and "pixel_values" not in parameters:
        inputs = [samples.texts(model.config)]
    elif main == "pixel_values":
        inputs = _images(model, folder)
    elif main in ("input_values", "input_features"):
        if not any(folder.glob("*processor_config.json")):
            raise InputError("it has no preprocessor_config.json to say what sound it takes")
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, **LOCAL)
        inputs = [samples.sounds(extractor, main)]
    else:
        raise InputError(
            f"{type(model).__name__} does not encode a text, an image or a sound alone"
        )
    options = {"return_dict": True} | ({"use_cache": False} if "use_cache" in parameters else {})

    def run(inputs: Tensors) -> Tensors:
        found = model(**inputs, **options)
        outputs = {name: found[name] for name in _OUTPUTS if found.get(name) is not None}
        if "pooler_output" in outputs:  # a convolutional network's is [batch, width, 1, 1]
            outputs["pooler_output"] = outputs["pooler_output"].flatten(1)
        return outputs

    return Network(model, run, inputs)


def _images(model: Any, folder: Path) -> list[Inputs]:
    config = getattr(model.config, "vision_config", model.config)
    size = published_settings(ModelFiles(folder)).get("size") or getattr(config, "image_size", 224)
    height, width = (size, size) if isinstance(size, int) else size
    has_positions = any("position" in name for name in model.state_dict())
    return samples.images(getattr(config, "num_channels", 3), height, width, not has_positions)


def _towers(model: Any, folder: Path) -> Network:
    """Both halves of a model such as CLIP; or its image half, if padding changes a text."""
    if not hasattr(model.config, "vision_config") or not hasattr(model.config, "text_config"):
        raise InputError(
            f"{type(model).__name__} does not have a tower for images and one for text"
        )

    def embed_texts(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return model.get_text_features(input_ids=ids, attention_mask=mask).pooler_output

    def run(inputs: Tensors) -> Tensors:
        pixels = inputs["pixel_values"]
        outputs = {"image_embeds": model.get_image_features(pixel_values=pixels).pooler_output}
        if "input_ids" in inputs:
            outputs["text_embeds"] = embed_texts(inputs["input_ids"], inputs["attention_mask"])
        return outputs

    pictures, words = _images(model, folder)[-1], samples.texts(model.config.text_config)
    ids, mask = (values[-1:] for values in words.traced.values())
    length = int(mask.sum())
    padded, alone = embed_texts(ids, mask), embed_texts(ids[:, :length], mask[:, :length])
    if torch.allclose(padded, alone, rtol=1e-3, atol=1e-4):
        return Network(model, run, [samples.side_by_side(pictures, words)])
    return Network(model, run, [pictures])
