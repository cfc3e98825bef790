"""Tokenizing texts for a model."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from arctune.data import sentence_files
from arctune.data.backbones import Location, ModelFiles
from arctune.data.dataset import Dataset, Rows
from arctune.data.labels import names_as_words
from arctune.data.model_inputs import is_companion, model_inputs
from arctune.data.options import PreprocessOptions
from arctune.data.preprocessor import Preprocessor
from arctune.data.sentence_files import encoder_file, positive
from arctune.errors import InputError
from arctune.utils.extras import import_extra

TOKENIZER_KEY = "tokenizer"
_USUAL_MAX_LENGTH = 512
_CUT_SAMPLE, _LEAST_CUT = 1000, 0.05
_SAMPLE_TEXTS = ("one", "one or two", "three")
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")
# These families number their positions from the padding token's id + 1.
_OFFSET_POSITIONS = {
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "xmod"),
    *("mpnet", "longformer", "data2vec-text", "ibert", "luke", "esm"),
}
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
    takes_prefix = True

    inputs: dict[str, dict[str, str]]
    max_length: int
    fixed_length: bool
    pad_id: int
    tokenizer: str = field(repr=False)
    prefix: str = ""
    first_position: int = 0

    def __post_init__(self) -> None:
        for name, entry in self.inputs.items():
            if entry.keys() != {"role", "dtype"} or entry["role"] not in _ROLES.values():
                raise InputError(f"the input {name!r} has no known role and type")
        if self.max_length < 1 or min(self.pad_id, self.first_position) < 0:
            raise InputError(
                f"cannot cut texts to {self.max_length} tokens, padded with {self.pad_id}"
            )
        self._tokenizer = _load_tokenizer(self.tokenizer, "the model's tokenizer")
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self.max_length)
        if self.prefix and len(self._encodings([""])[0].ids) >= self.max_length:
            raise InputError(
                f"the prefix {self.prefix!r:.80} leaves no room for text in {self.max_length} "
                "tokens; see --prefix and --max-length"
            )

    @classmethod
    def recognises(cls, model: onnx.ModelProto) -> bool:
        main = [value for value in model_inputs(model) if not is_companion(value)]
        whole = all(value.dtype.kind in "iu" and value.dtype.itemsize >= 4 for value in main)
        return whole and any(
            input_role(value.name) in ("ids", None) and len(value.shape or "nt") == 2
            for value in main
        )

    @classmethod
    def is_required(
        cls,
        model: onnx.ModelProto,
        backbone: Location | None,
        options: PreprocessOptions,
        recorded: Preprocessor | None,
    ) -> bool:
        """Integer inputs may also be codes, counts or samples."""
        if recorded:
            return isinstance(recorded, cls)
        if not cls.recognises(model):
            return False
        named = any(value.name == "input_ids" for value in model_inputs(model))
        return named or tokenizer_file(backbone, options.tokenizer) is not None

    def examples_from_names(self, classes: Sequence[str]) -> dict[int, str]:
        return names_as_words(classes)

    @classmethod
    def usual_lengths(cls, model: onnx.ModelProto) -> tuple[int, ...]:
        return (64, 16)

    @classmethod
    def contents(cls, data: Dataset) -> Iterator[bytes]:
        for rows in data.batches(256):
            yield from (json.dumps(text).encode() for text in data.inputs(rows))

    @classmethod
    def restored(cls, description: dict[str, Any], metadata: Mapping[str, str]) -> TextPreprocessor:
        return cls(**description, tokenizer=metadata[TOKENIZER_KEY])

    @classmethod
    def for_model(
        cls,
        model: onnx.ModelProto,
        backbone: Location | None,
        options: PreprocessOptions,
        recorded: Preprocessor | None,
        data: Dataset,
    ) -> TextPreprocessor:
        if not isinstance(recorded, cls):
            return cls._from_files(model, backbone, options)
        prefix = recorded.prefix if options.prefix is None else options.prefix
        if options.tokenizer is None:
            length = options.max_length or recorded.max_length
            return replace(recorded, max_length=length, prefix=prefix)
        return cls._from_files(model, backbone, replace(options, prefix=prefix))

    @classmethod
    def _from_files(
        cls, model: onnx.ModelProto, backbone: Location | None, options: PreprocessOptions
    ) -> TextPreprocessor:
        inputs, fixed = _text_inputs(model)
        location, path = options.tokenizer or backbone, tokenizer_file(backbone, options.tokenizer)
        if location is None or path is None:
            raise InputError(
                f"found no tokenizer.json with {location or 'the model'}. Give its file, its "
                "folder or a Hugging Face id with --tokenizer."
            )
        files = ModelFiles(location, converts=not options.tokenizer)
        try:
            tokenizer = _load_tokenizer(path.read_bytes().decode("utf-8-sig", "replace"), path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        _check_vocabulary(model, inputs, tokenizer, path)
        own = files if backbone is None or options.tokenizer is None else ModelFiles(backbone)
        settings = files.config(encoder_file(files, "tokenizer_config.json"))
        sentence, pad_id = sentence_files.encoder_settings(own), _pad_id(tokenizer, settings)
        config = own.config(encoder_file(own, "config.json")) or files.config("config.json")
        first_position, positions = _positions(model, config, pad_id)

        trained = positive(sentence.get("max_seq_length"))
        stated = positive(settings.get("model_max_length"))
        limit = fixed or positions or (stated and max(stated, trained or 0))
        cut = (tokenizer.truncation or {}).get("max_length")
        usual = (trained, stated, cut, limit, _USUAL_MAX_LENGTH)
        length = next(filter(None, usual))
        length = fixed or min(length, limit or length)
        if options.max_length is not None:
            length, least = options.max_length, tokenizer.num_special_tokens_to_add(False) + 1
            if length < least or length > (limit or length) or length != (fixed or length):
                allowed = f"from {least} to {limit}" if limit else f"at least {least}"
                raise InputError(f"--max-length must be {fixed or allowed}, not {length}")
        if sentence.get("do_lower_case"):
            _lower_case(tokenizer)
        tokenizer.no_padding()
        tokenizer.enable_truncation(length)
        prefix = sentence_files.default_prompt(own) if options.prefix is None else options.prefix
        if all(entry["role"] != "positions" for entry in inputs.values()):
            first_position = 0  # the model numbers them itself
        text = tokenizer.to_str()
        return cls(inputs, length, fixed is not None, pad_id, text, prefix, first_position)

    def _encodings(self, texts: Sequence[str]) -> list[Any]:
        try:
            return self._tokenizer.encode_batch_fast([self.prefix + text for text in texts])
        except Exception as error:  # the library raises bare Exception
            raise InputError(f"the model's tokenizer does not work: {error}") from error

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        # A text of no tokens would leave nothing to pool.
        return [encoding.ids or [self.pad_id] for encoding in self._encodings(texts)]

    @property
    def prefix_tokens(self) -> int:
        """The tokens up to the end of the prefix, an opening special token included."""
        special = self._encodings([""])[0].special_tokens_mask if self.prefix else []
        return len(special) - sum(special[-1:])

    def count_cut(self, data: Dataset, rows: np.ndarray) -> int:
        """How many of these rows lose their end."""
        blocks = (data.inputs(rows[start : start + 256]) for start in range(0, len(rows), 256))
        return sum(bool(one.overflowing) for texts in blocks for one in self._encodings(texts))

    def data_notes(self, data: Dataset, lengths: np.ndarray | None) -> list[str]:
        full = np.ones(len(data)) if lengths is None else lengths == self.max_length
        cut = self.count_cut(data, np.flatnonzero(full))
        note = f"{cut:,} of the {len(data):,} texts of {data.source} were cut"
        return [f"{note} to {self.max_length} tokens (--max-length)."] if cut else []

    @classmethod
    def described(cls, record: Mapping[str, Any]) -> list[tuple[str, str]]:
        rows = [("texts", f"cut after {record['max_length']:,} tokens")]
        return rows + [("prefix", f'"{record.get("prefix")}"')] * ("prefix" in record)

    def excerpt(self, data: Dataset, row: int) -> str:
        return str(data.inputs([row])[0])

    def advice(self, data: Dataset) -> str | None:
        rows = np.sort(np.random.default_rng(0).permutation(len(data))[:_CUT_SAMPLE])
        if (share := self.count_cut(data, rows) / len(rows)) < _LEAST_CUT:
            return None
        remedy = "use a backbone that takes longer texts"
        if not self.fixed_length:
            remedy = f"raise --max-length as far as the backbone allows, or {remedy}"
        return (
            f"About {share:.0%} of the training texts were cut after {self.max_length:,} tokens. "
            f"If their ends tell the class, {remedy}."
        )

    def sample_feeds(self, model: onnx.ModelProto) -> dict[str, np.ndarray]:
        return self._padded(_SAMPLE_TEXTS, None)

    def lengths(self, data: Dataset) -> np.ndarray:
        lengths = np.full(len(data), self.max_length, np.int32)
        for rows in () if self.fixed_length else data.batches(256):
            lengths[rows] = [len(ids) for ids in self._encode(data.inputs(rows))]
        return lengths

    def _feeds(self, data: Dataset, rows: Rows, length: int | None) -> dict[str, np.ndarray]:
        return self._padded(data.inputs(rows), length)

    def _padded(self, texts: Sequence[str], length: int | None) -> dict[str, np.ndarray]:
        encoded = self._encode(texts)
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
            "positions": np.broadcast_to(np.arange(width) + self.first_position, mask.shape),
        }
        return {
            name: np.ascontiguousarray(values[entry["role"]], entry["dtype"])
            for name, entry in self.inputs.items()
        }

    def _input_types(self) -> dict[str, str]:
        return {name: entry["dtype"] for name, entry in self.inputs.items()}

    def _description(self) -> dict[str, Any]:
        unused = [key for key in ("prefix", "first_position") if not getattr(self, key)]
        return {k: value for k, value in asdict(self).items() if k not in ("tokenizer", *unused)}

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


def _positions(
    model: onnx.ModelProto, config: dict[str, Any], pad_id: int
) -> tuple[int, int | None]:
    """The first position's number, and the count of tokens that the model has positions for."""
    rows = positive(config.get("max_position_embeddings") or config.get("n_positions"))
    shifted = str(config.get("model_type")) in _OFFSET_POSITIONS
    for table in model.graph.initializer:
        if table.name.endswith("position_embeddings.weight") and len(table.dims) == 2:
            rows = rows or table.dims[0]
            # They are the ones that find positions by counting the tokens that are not padding.
            shifted |= not config and any(node.op_type == "CumSum" for node in model.graph.node)
    first = pad_id + 1 if shifted else 0
    return first, rows and rows - first


def _lower_case(tokenizer: Any) -> None:
    normalizers = import_extra("tokenizers", "text", "Reading text").normalizers
    rest = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])


def tokenizer_file(backbone: Location | None, given: Location | None) -> Path | None:
    if given is not None and Path(given).expanduser().is_file():
        return Path(given).expanduser()
    if (location := given or backbone) is None:
        return None
    files = ModelFiles(location, converts=not given)  # the same, whatever has been converted
    return files.find(encoder_file(files, "tokenizer.json"))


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
