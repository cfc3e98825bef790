"""How a backbone's publisher makes the embedding, by the files that come with the model."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import ml_dtypes  # noqa: F401  (lets NumPy hold bfloat16 weights)
import numpy as np
import safetensors.numpy

from arctune.data import sentence_files
from arctune.data.backbones import Location, ModelFiles
from arctune.data.modalities.text import TextPreprocessor
from arctune.data.preprocessor import Preprocessor
from arctune.data.pretrained import Module
from arctune.errors import InputError
from arctune.model.pooling import ACTIVATIONS, Dense, Layer, Normalize, Pooling, Truncate

WEIGHTS_FILE = "model.safetensors"
# sentence-transformers' name -> (ours, its flag in the older format), in the older format's order
_MODES = {
    "cls": ("first", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt_length", "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "pooling_mode_weightedmean_tokens"),
    "lasttoken": ("last", "pooling_mode_lasttoken"),
}
# By transformers' model_type. A masked autoencoder has a class token, and no loss trains it.
_FAMILY_MODES = {
    **dict.fromkeys(("dinov2", "dinov2_with_registers", "dinov3_vit", "vit", "deit"), "first"),
    "clip_vision_model": "first",
    "clip_text_model": "last",
    "vit_mae": "mean",
}


@dataclass(frozen=True)
class Publisher:
    """`prefix_tokens` counts the tokens that a prompt puts before each text."""

    files: ModelFiles
    prefix_tokens: int = 0
    takes_text: bool = True

    @classmethod
    def of(cls, location: Location, preprocessor: Preprocessor) -> "Publisher":
        if isinstance(preprocessor, TextPreprocessor):
            return cls(ModelFiles(location), preprocessor.prefix_tokens)
        return cls(ModelFiles(location), takes_text=False)

    @cached_property
    def modules(self) -> list[Module]:
        """sentence-transformers' steps after the encoder."""
        return sentence_files.modules(self.files)[1:] if self.takes_text else []

    def family_mode(self) -> str | None:
        """The pooling that transformers or timm gives this kind of model."""
        config = self.files.config("config.json")
        if config.get("use_mean_pooling") or config.get("global_pool") == "avg":
            return "mean"
        return _FAMILY_MODES.get(str(config.get("model_type")))

    def pooling(self, with_layers: bool) -> Pooling:
        """What the modules do with the encoder's tokens."""
        first, *rest = self.modules
        if first.kind != "Pooling":
            raise self._refusal(first, "comes before any pooling")
        config = self._config(first)
        modes = config.get("pooling_mode") or [m for m in _MODES if config.get(_MODES[m][1])]
        modes = (modes if isinstance(modes, list) else [modes]) or ["mean"]
        for mode in modes:
            if str(mode) not in _MODES:
                raise self._refusal(first, f"has the unknown mode {mode!r}")
        skipped = 0 if config.get("include_prompt", True) else self.prefix_tokens
        pooling = Pooling(tuple(_MODES[mode][0] for mode in modes), skipped)
        return replace(pooling, layers=self._layers(rest)) if with_layers else pooling

    def missing_layers(self, products: int) -> tuple[Layer, ...]:
        """The steps left for a model that pools, and then has this many matrix products."""
        dense = [index for index, module in enumerate(self.modules) if module.kind == "Dense"]
        if products >= len(dense):
            return self._layers([])
        # Normalising a second time changes nothing.
        rest = self.modules[dense[products - 1] + 1 if products else 0 :]
        return self._layers([module for module in rest if module.kind != "Pooling"])

    def _layers(self, modules: list[Module]) -> tuple[Layer, ...]:
        width = sentence_files.truncated_width(self.files)
        return (*map(self._layer, modules), *([Truncate(width)] if width else []))

    def _layer(self, module: Module) -> Layer:
        if module.kind not in ("Dense", "Normalize"):
            raise self._refusal(module, "is not one that arctune can apply")
        config = self.files.config(module.file("config.json"))
        for key in ("module_input_name", "module_output_name"):
            if config.get(key) not in (None, "sentence_embedding"):
                raise self._refusal(module, f"works on {config[key]!r}")
        return Normalize() if module.kind == "Normalize" else self._dense(module)

    def _dense(self, module: Module) -> Dense:
        config = self._config(module)
        function = str(config.get("activation_function", "torch.nn.Tanh"))
        activation = function.rpartition(".")[2]
        if not function.startswith("torch.") or activation not in ACTIVATIONS:
            raise self._refusal(module, f"has the unknown activation {function}")
        if (path := self.files.find(module.file(WEIGHTS_FILE))) is None:
            raise self._refusal(
                module, f"has no {WEIGHTS_FILE}, which saving the model again would write"
            )
        try:
            found = {k: v.astype(np.float32) for k, v in safetensors.numpy.load_file(path).items()}
            weight = found["linear.weight"]
        except (OSError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise InputError(f"Cannot read a Dense layer from {path}: {error}") from error
        bias, shortcut = found.get("linear.bias"), found.get("residual.weight")
        residual = bool(config.get("use_residual"))
        return Dense(module.folder, weight, bias, activation, residual, shortcut)

    def _config(self, module: Module) -> dict[str, Any]:
        if not (config := self.files.config(module.file("config.json"))):
            raise self._refusal(module, "has no config.json")
        return config

    def _refusal(self, module: Module, reason: str) -> InputError:
        return InputError(
            f"The module {module.kind} ('{module.folder}') of {self.files.name} {reason}. Export "
            "the whole model, with an output sentence_embedding, or choose --pooling to go "
            "without its modules."
        )
