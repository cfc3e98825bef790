"""Tokenizing texts for a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from arctune.data.backbones import Location, ModelFiles
from arctune.data.dataset import Dataset, Rows
from arctune.data.modalities.options import PreprocessOptions
from arctune.data.model_inputs import model_inputs
from arctune.data.preprocessor import Preprocessor
from arctune.errors import InputError
from arctune.utils.extras import import_extra

TOKENIZER_KEY = "tokenizer"
_USUAL_MAX_LENGTH = 512
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")
# The first word that an input's name holds gives its role.
_ROLES = {
    "mask": "mask",
    "type": "type_ids",
    "segment": "type_ids",
    "position": "positions",
    "ids": "ids",
    "token": "ids",
}


def input_role(name: str) -> str | None:
    return next((role for word, role in _ROLES.items() if word in name.lower()), None)


def _load_tokenizer(text: str, source: object) -> Any:
    library = import_extra("tokenizers", "text", "Reading text")
    try:
        return library.Tokenizer.from_str(text)
    except Exception as error:  # the library raises bare Exception
        raise InputError(f"{source} is not a tokenizer.json file: {error}") from error


@dataclass
class TextPreprocessor(Preprocessor):
    """`inputs` maps each input's name to its role and type. Padding is on the right."""

    kind = "text"

    inputs: dict[str, dict[str, str]]
    max_length: int
    fixed_length: bool
    pad_id: int
    tokenizer: str = field(repr=False)

    def __post_init__(self) -> None:
        for name, entry in self.inputs.items():
            if entry.keys() != {"role", "dtype"} or entry["role"] not in _ROLES.values():
                raise InputError(f"the input {name!r} has no known role and type")
        if self.max_length < 1 or self.pad_id < 0:
            raise InputError(
                f"cannot cut texts to {self.max_length} tokens, padded with {self.pad_id}"
            )
        self._tokenizer = _load_tokenizer(self.tokenizer, "the model's tokenizer")
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self.max_length)

    @classmethod
    def for_model(
        cls, model: onnx.ModelProto, backbone: Location | None, options: PreprocessOptions
    ) -> TextPreprocessor:
        inputs, fixed = _text_inputs(model)
        files, path = _find_tokenizer(backbone, options.tokenizer)
        try:
            tokenizer = _load_tokenizer(path.read_bytes().decode("utf-8-sig", "replace"), path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        _check_vocabulary(model, inputs, tokenizer, path)
        settings = files.config("tokenizer_config.json")
        limits = [
            settings.get("model_max_length"),
            files.config("config.json").get("max_position_embeddings"),
        ]
        limit = fixed or min((n for n in limits if isinstance(n, int) and 0 < n < 2**20), default=0)
        usual = (tokenizer.truncation or {}).get("max_length", _USUAL_MAX_LENGTH)
        length = fixed or min(usual, limit or usual)
        if options.max_length is not None:
            length, least = options.max_length, tokenizer.num_special_tokens_to_add(False) + 1
            if length < least or length > (limit or length) or length != (fixed or length):
                allowed = f"from {least} to {limit}" if limit else f"at least {least}"
                raise InputError(f"--max-length must be {fixed or allowed}, not {length}")
        pad_id = _pad_id(tokenizer, settings)
        tokenizer.no_padding()
        tokenizer.enable_truncation(length)
        return cls(inputs, length, fixed is not None, pad_id, tokenizer.to_str())

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        # A text of no tokens would leave nothing to pool.
        try:
            encodings = self._tokenizer.encode_batch_fast(texts)
        except Exception as error:  # the library raises bare Exception
            raise InputError(f"the model's tokenizer does not work: {error}") from error
        return [encoding.ids or [self.pad_id] for encoding in encodings]

    def lengths(self, data: Dataset) -> np.ndarray:
        lengths = np.full(len(data), self.max_length, np.int32)
        for rows in () if self.fixed_length else data.batches(256):
            lengths[rows] = [len(ids) for ids in self._encode(data.inputs(rows))]
        return lengths

    def _feeds(self, data: Dataset, rows: Rows, length: int | None) -> dict[str, np.ndarray]:
        encoded = self._encode(data.inputs(rows))
        longest = max(map(len, encoded), default=0)
        if length is not None and length < longest:
            raise ValueError(f"cannot pad {longest} tokens to {length}")
        width = self.max_length if self.fixed_length else length or longest
        mask = np.arange(width) < np.array([len(ids) for ids in encoded])[:, None]
        ids = np.full(mask.shape, self.pad_id, np.int64)
        ids[mask] = [token for tokens in encoded for token in tokens]
        values = {
            "ids": ids,
            "mask": mask,
            "type_ids": np.zeros_like(ids),
            "positions": np.broadcast_to(np.arange(width), mask.shape),
        }
        return {
            name: np.ascontiguousarray(values[entry["role"]], entry["dtype"])
            for name, entry in self.inputs.items()
        }

    def _input_types(self) -> dict[str, str]:
        return {name: entry["dtype"] for name, entry in self.inputs.items()}

    def _description(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "tokenizer"}

    def metadata(self) -> dict[str, str]:
        return {**super().metadata(), TOKENIZER_KEY: self.tokenizer}


def _text_inputs(model: onnx.ModelProto) -> tuple[dict[str, dict[str, str]], int | None]:
    """Give each input its role, and find the sequence length if the model fixes it."""
    values = model_inputs(model)
    roles = [input_role(value.name) for value in values]
    if "ids" not in roles and roles.count(None) == 1:
        roles[roles.index(None)] = "ids"
    ids = values[roles.index("ids")] if "ids" in roles else values[0]
    if None in roles or roles.count("ids") != 1 or ids.dtype.kind not in "iu":
        found = ", ".join(f"{value.name!r} ({value.dtype})" for value in values)
        raise InputError(
            f"the data holds text, but the model's inputs are {found}; expected integer input_ids, "
            "and optionally attention_mask, token_type_ids and position_ids"
        )
    inputs = {
        value.name: {"role": str(role), "dtype": value.dtype.name}
        for value, role in zip(values, roles, strict=True)
    }
    return inputs, ids.shape[-1] if ids.shape else None


def _find_tokenizer(backbone: Location | None, given: Location | None) -> tuple[ModelFiles, Path]:
    location = given or backbone
    if location is not None:
        files = ModelFiles(location)
        is_file = given is not None and Path(given).expanduser().is_file()
        path = Path(location).expanduser() if is_file else files.find("tokenizer.json")
        if path is not None:
            return files, path
    raise InputError(
        f"found no tokenizer.json with {location or 'the model'}. Give its file, its folder or a "
        "Hugging Face id with --tokenizer."
    )


def _pad_id(tokenizer: Any, settings: dict[str, Any]) -> int:
    if tokenizer.padding:
        return int(tokenizer.padding["pad_id"])
    named = settings.get("pad_token")
    named = named.get("content") if isinstance(named, dict) else named
    found = (
        tokenizer.token_to_id(token) for token in (named, *_PAD_TOKENS) if isinstance(token, str)
    )
    return next((number for number in found if number is not None), 0)


def _check_vocabulary(
    model: onnx.ModelProto, inputs: dict[str, dict[str, str]], tokenizer: Any, path: Path
) -> None:
    """Refuse another model's tokenizer, where its ids run past the embedding table."""
    rows = {tensor.name: tensor.dims[0] for tensor in model.graph.initializer if tensor.dims}
    ids = next(name for name, entry in inputs.items() if entry["role"] == "ids")
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    for node in model.graph.node:
        if (
            node.op_type == "Gather"
            and node.input[1] == ids
            and size > rows.get(node.input[0], size)
        ):
            raise InputError(
                f"{path} has {size:,} tokens, but the model embeds only {rows[node.input[0]]:,}; "
                "it belongs to another model"
            )
