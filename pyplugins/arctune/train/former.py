"""The defaults with which the runs in checkpoints of formats 1 and 2 read their backbone."""

import json
from dataclasses import replace

import onnx

from arctune.data import PreprocessOptions
from arctune.data.backbones import Location, ModelFiles
from arctune.data.modalities.text import TOKENIZER_KEY, tokenizer_file
from arctune.data.model_inputs import model_inputs
from arctune.data.preprocessing import takes_text
from arctune.data.sentence_files import positive
from arctune.model.embedding import unnamed_embedding

_OUTPUTS = ("embedding", "sentence_embedding", "last_hidden_state", "token_embeddings")


def former_tensor(model: onnx.ModelProto) -> str:
    outputs = [value.name for value in model.graph.output]
    return next((name for name in _OUTPUTS if name in outputs), None) or unnamed_embedding(model)


def former_options(
    model: onnx.ModelProto, backbone: Location | None, options: PreprocessOptions | None
) -> PreprocessOptions | None:
    """No prefix, and the cut of tokenizer.json or 512, within the limits of the settings files."""
    if not takes_text(model, backbone, options):
        return options
    options = replace(options or PreprocessOptions(), prefix="")
    location, path = options.tokenizer or backbone, tokenizer_file(backbone, options.tokenizer)
    recorded = any(entry.key == TOKENIZER_KEY for entry in model.metadata_props)
    fixed = any(value.shape and value.shape[-1] for value in model_inputs(model))
    if options.max_length or fixed or (recorded and not options.tokenizer):
        return options
    if location is None or path is None:
        return options
    files = ModelFiles(location)
    limits = [
        (json.loads(path.read_bytes()).get("truncation") or {}).get("max_length", 512),
        positive(files.config("tokenizer_config.json").get("model_max_length")),
        positive(files.config("config.json").get("max_position_embeddings")),
    ]
    return replace(options, max_length=min(filter(None, limits)))
