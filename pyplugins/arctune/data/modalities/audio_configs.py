"""What a sound model takes, by the flags, its metadata, its publisher's files, or its interface."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx

from arctune.data.backbones import ModelFiles
from arctune.data.modalities.audio_features import CONVENTIONS, FrontEnd, bins_axis, sound_input
from arctune.data.model_inputs import ModelInput, model_inputs
from arctune.data.options import PreprocessOptions
from arctune.errors import InputError
from arctune.utils.extras import import_extra

Settings = dict[str, Any]  # fields of FrontEnd, a "convention", and "frame_ms" and "hop_ms"

_USUAL_RATE, _USUAL_BINS, _FRAME_MS, _HOP_MS, _WHISPER_FRAMES = 16000, 80, 25, 10, 3000
_FRAMEWORKS = ("wespeaker", "3d-speaker", "nemo")
_NORMALISATIONS = {"": "none", "global-mean": "mean", "per_feature": "standard"}
# The name of the input, its rank, and the name of an output, as each project's exporter has them.
_INTERFACES = {
    ("feats", 3, "embs"): "wespeaker",
    ("feature", 3, "embedding"): "3d-speaker",
    ("audio_signal", 3, "embs"): "nemo",
    ("input_values", 2, "last_hidden_state"): "wav2vec2",
    ("input_values", 2, "logits"): "wav2vec2",
    ("input_features", 3, "last_hidden_state"): "whisper",
}


def interface_convention(model: onnx.ModelProto) -> str | None:
    keys = (
        (value.name, len(value.shape or ()), output.name)
        for value in model_inputs(model)
        for output in model.graph.output
    )
    return next((_INTERFACES[key] for key in keys if key in _INTERFACES), None)


def metadata_settings(model: onnx.ModelProto) -> Settings:
    """By the keys of sherpa-onnx's exports."""
    found = {entry.key: entry.value for entry in model.metadata_props}
    settings: Settings = {"rate": found.get("sample_rate")}
    if (framework := found.get("framework", "").lower()) not in _FRAMEWORKS:
        return _stated(settings)
    settings["convention"] = framework
    if framework != "wespeaker":  # whose makers always remove the mean, which sherpa-onnx does not
        kind = found.get("feature_normalize_type")
        settings["normalise"] = _NORMALISATIONS.get(kind, kind) if kind is not None else None
    return _stated(
        settings,
        scale={"0": 32768.0, "1": 1.0}.get(found.get("normalize_samples", "")),
        bins=found.get("feat_dim"),
        frame_ms=found.get("window_size_ms"),
        hop_ms=found.get("window_stride_ms"),
        window=found.get("window_type"),
    )


def transformers_settings(files: ModelFiles) -> Settings:
    config = files.config("preprocessor_config.json") or _section(
        files.config("processor_config.json"), "feature_extractor"
    )
    if "sampling_rate" not in config:
        return {}
    kind, settings = config.get("feature_extractor_type"), {"rate": config["sampling_rate"]}
    if kind == "WhisperFeatureExtractor":
        return _stated(
            settings,
            convention="whisper",
            bins=config.get("feature_size"),
            frame=config.get("n_fft"),
            hop=config.get("hop_length"),
        )
    # The first wav2vec2 models name no extractor.
    if kind == "Wav2Vec2FeatureExtractor" or (kind is None and config.get("feature_size") == 1):
        normalised = config.get("do_normalize", True)
        return _stated(settings, convention="wav2vec2" if normalised else "waveform")
    return _stated(settings, obstacle=kind)


def _yaml_settings(files: ModelFiles) -> Settings:
    """WeSpeaker's config.yaml, or the model_config.yaml of a .nemo archive."""
    data = _section(_read_yaml(files, "config.yaml"), "dataset_args")
    if (fbank := _section(data, "fbank_args")) and data.get("frontend", "fbank") == "fbank":
        return _stated(
            {"convention": "wespeaker", "rate": data.get("resample_rate")},
            bins=fbank.get("num_mel_bins"),
            frame_ms=fbank.get("frame_length"),
            hop_ms=fbank.get("frame_shift"),
        )
    mels = _section(_read_yaml(files, "model_config.yaml"), "preprocessor")
    if not str(mels.get("_target_")).endswith("AudioToMelSpectrogramPreprocessor"):
        return {}
    frame, hop = (1000 * float(mels.get(key, 0)) for key in ("window_size", "window_stride"))
    return _stated(
        {"convention": "nemo", "rate": mels.get("sample_rate"), "window": mels.get("window")},
        normalise=_NORMALISATIONS.get(kind := mels.get("normalize", "per_feature") or "", kind),
        bins=mels.get("features"),
        frame_ms=frame or None,
        hop_ms=hop or None,
    )


def _read_yaml(files: ModelFiles, name: str) -> Any:
    if (path := files.find(name)) is None:
        return None
    yaml = import_extra("yaml", "audio", f"Reading {path}")
    try:
        return yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _section(config: Any, key: str) -> Mapping[str, Any]:
    found = config.get(key) if isinstance(config, dict) else None
    return found if isinstance(found, dict) else {}


def _stated(settings: Settings, **more: Any) -> Settings:
    return {key: value for key, value in (settings | more).items() if value is not None}


def choose_front_end(
    model: onnx.ModelProto, files: ModelFiles | None, options: PreprocessOptions, recorded: Settings
) -> tuple[FrontEnd, list[str]]:
    """The front end, and notes on all that had to be assumed."""
    value = sound_input(model)
    try:
        known = recorded or metadata_settings(model)
        if files and not known.keys() & {"convention", "features"}:
            known = (transformers_settings(files) or _yaml_settings(files)) | known
        named = options.audio_features
        if named and named != known.get("convention"):
            known = _stated({"convention": named, "rate": known.get("rate")})
        guessed = not known.keys() & {"convention", "features"}
        if guessed:
            known["convention"] = _guess(model, value, known.get("obstacle"))
        if options.audio_rate is not None:
            known["rate"] = options.audio_rate
        front = _fitted(value, known)
    except InputError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"the backbone's settings for sound are damaged: {error}") from error
    notes = []
    if guessed:
        notes.append(
            f"Assumed {known['convention']} features from the names of the backbone's input and "
            "output; if it differs, give --audio-features."
        )
    if "rate" not in known:
        notes.append(f"Assumed that the backbone takes {front.rate:,} Hz; see --audio-rate.")
    return front, notes


def _guess(model: onnx.ModelProto, value: ModelInput, obstacle: str | None) -> str:
    convention = None if obstacle else interface_convention(model)
    if convention is None or (
        convention == "whisper" and _WHISPER_FRAMES not in (value.shape or ())
    ):
        cause = f"asks for {obstacle}, which arctune lacks" if obstacle else "does not say"
        raise InputError(
            f"what does the input {value.name!r} take of a sound? The backbone {cause}. "
            f"Give --audio-features ({', '.join(CONVENTIONS)}) and --audio-rate."
        )
    return convention


def _fitted(value: ModelInput, known: Settings) -> FrontEnd:
    """Fills in what follows from the convention and from the input's shape."""
    if (convention := known.get("convention")) and convention not in CONVENTIONS:
        raise InputError(f"--audio-features must be one of {', '.join(CONVENTIONS)}")
    settings = CONVENTIONS.get(convention or "", {}) | known
    rate, features = int(settings.get("rate", _USUAL_RATE)), settings["features"]
    fields: Settings = {k: settings[k] for k in ("scale", "normalise", "window") if k in settings}
    shape = value.shape or ()
    axis = bins_axis(value, features) if len(shape) == 3 else 0
    bins, frames = (shape[axis], shape[3 - axis]) if axis else (1, shape[1])
    wanted = 1 if features == "waveform" else int(settings.get("bins", bins or _USUAL_BINS))
    if bins not in (None, wanted) or (wanted == 1) != (features == "waveform"):
        raise InputError(
            f"the model's input {value.name!r} has the shape {[size or 'any' for size in shape]}, "
            f"which does not fit {convention or features} features"
            + f" of {wanted} bins"
            * (wanted > 1)
        )
    if features != "waveform":
        fields["bins"] = wanted
        for key, usual in (("frame", _FRAME_MS), ("hop", _HOP_MS)):
            fields[key] = int(
                settings.get(key, rate * float(settings.get(f"{key}_ms", usual)) / 1000)
            )
    front = FrontEnd(features=features, rate=rate, **fields)
    if frames := frames or (_WHISPER_FRAMES if features == "whisper" else None):
        front.samples = front.samples_for(frames)
    return front
