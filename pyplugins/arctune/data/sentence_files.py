"""What the files of a sentence-transformers model say about its embedding."""

from typing import Any

from arctune.data.backbones import ModelFiles
from arctune.data.pretrained import Module, listed_modules
from arctune.errors import InputError

_MODEL_SETTINGS = "config_sentence_transformers.json"
_ENCODER_SETTINGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
SETTINGS_FILES = ("modules.json", _MODEL_SETTINGS, *_ENCODER_SETTINGS)


def modules(files: ModelFiles) -> list[Module]:
    """The model's steps in order, the encoder first; none for any other kind of model."""
    if path := files.find("modules.json"):
        return listed_modules(path)
    pooling = Module("Pooling", "1_Pooling")
    return [Module("Transformer", ""), pooling] if files.find(pooling.file("config.json")) else []


def encoder_file(files: ModelFiles, name: str) -> str:
    """Early models keep the encoder's files in a folder such as `0_Transformer`."""
    inner = [module.file(name) for module in modules(files)[:1]]
    return next(filter(files.find, inner), name)


def encoder_settings(files: ModelFiles) -> dict[str, Any]:
    """Holds `max_seq_length` and `do_lower_case`."""
    found = (files.config(encoder_file(files, name)) for name in _ENCODER_SETTINGS)
    return next(filter(None, found), {})


def default_prompt(files: ModelFiles) -> str:
    settings = files.config(_MODEL_SETTINGS)
    name, prompts = settings.get("default_prompt_name"), settings.get("prompts")
    if name is None:
        return ""
    prompt = prompts.get(str(name)) if isinstance(prompts, dict) else None
    if not isinstance(prompt, str):
        raise InputError(
            f"{files.find(_MODEL_SETTINGS)} has no text for its default prompt {name!r}; "
            "give one with --prefix"
        )
    return prompt


def truncated_width(files: ModelFiles) -> int | None:
    """The leading features that a Matryoshka model was saved to keep."""
    return positive(files.config(_MODEL_SETTINGS).get("truncate_dim"))


def positive(value: Any) -> int | None:
    """A size from a settings file. transformers writes 1e30 for no limit."""
    return int(value) if type(value) in (int, float) and 1 <= value < 2**20 else None
