"""Filter banks against Kaldi's, and how a front end's settings are found and stored."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from arctune import InputError
from arctune.data import PreprocessOptions, load_preprocessor, make_preprocessor, open_dataset
from arctune.graph.precision import with_half_products
from arctune.model.backbone import read_model
from arctune.runtime import create_session
from support.sound import RATE, backbone, features, noisy_voice

WAVE = noisy_voice(1, 0.5031) + np.float32(0.01)
STORED = Path(__file__).with_name("sound_record_3.json")


@pytest.mark.parametrize(
    ("convention", "scale", "window", "rate", "bins"),
    [
        ("kaldi", 32768, "povey", 16000, 80),
        ("kaldi", 32768, "povey", 8000, 23),
        ("wespeaker", 32768, "hamming", 16000, 80),
        ("3d-speaker", 1, "povey", 16000, 80),
    ],
)
def test_filter_banks_are_kaldis(convention, scale, window, rate, bins):
    knf = pytest.importorskip("kaldi_native_fbank", reason="needs the test extra")
    options, wave = knf.FbankOptions(), np.r_[WAVE, np.zeros(900, "f")]
    options.frame_opts.dither, options.frame_opts.window_type = 0, window
    options.frame_opts.samp_freq, options.mel_opts.num_bins = rate, bins
    bank = knf.OnlineFbank(options)
    bank.accept_waveform(rate, (wave * scale).tolist())
    expected = np.array([bank.get_frame(i) for i in range(bank.num_frames_ready)])
    expected -= expected.mean(0) * (convention != "kaldi")
    np.testing.assert_allclose(features(convention, wave, rate, bins=bins).T, expected, atol=2e-3)


def chosen(path, **options):
    data = open_dataset([Path("a.wav")], labelled=False)
    given = PreprocessOptions(**options)
    return make_preprocessor(read_model(path), data, backbone=path, options=given)


def test_metadata_comes_before_the_interface_and_a_flag_before_both(tmp_path):
    path = backbone(tmp_path / "m.onnx", framework="3d-speaker", sample_rate=8000)
    found = chosen(path)
    assert (found.window, found.scale, found.rate, found.frame) == ("povey", 1, 8000, 200)
    assert not found.notes
    found = chosen(path, audio_features="wespeaker", audio_rate=16000)
    assert (found.window, found.scale, found.rate, found.frame) == ("hamming", 32768, 16000, 400)
    nemo = {"window_size_ms": 20, "window_type": "hamming", "feature_normalize_type": ""}
    found = chosen(backbone(path, "x", ("B", 80, "T"), framework="nemo", sample_rate=RATE, **nemo))
    assert (found.frame, found.window, found.normalise) == (320, "hamming", "none")


WHISPER = {"feature_extractor_type": "WhisperFeatureExtractor", "sampling_rate": RATE, "n_fft": 512}
RAW = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 8000}
WESPEAKER = "dataset_args:\n  resample_rate: 8000\n  fbank_args: {frame_shift: 20, dither: 1.0}"
NEMO = "preprocessor: {_target_: a.AudioToMelSpectrogramPreprocessor, sample_rate: 8000, "


@pytest.mark.parametrize(
    ("name", "text", "shape", "expected"),
    [
        ("preprocessor_config.json", WHISPER, ("B", 80, 3000), {"frame": 512, "samples": 480_000}),
        (
            "processor_config.json",
            {"feature_extractor": RAW},
            ("B", "T"),
            {"normalise": "standard"},
        ),
        (
            "preprocessor_config.json",
            RAW | {"do_normalize": False},
            ("B", "T"),
            {"normalise": "none"},
        ),
        ("config.yaml", WESPEAKER, ("B", 200, 80), {"hop": 160, "samples": 199 * 160 + 200}),
        ("model_config.yaml", NEMO + "window_size: 0.02}", ("B", 80, "T"), {"frame": 160}),
    ],
)
def test_settings_come_from_the_publishers_files(tmp_path, name, text, shape, expected):
    (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text))
    found = chosen(backbone(tmp_path / "m.onnx", "x", shape, "y"))
    assert expected.items() <= vars(found).items() and not found.notes


def test_nothing_is_guessed_in_silence(tmp_path):
    features, rate = chosen(path := backbone(tmp_path / "m.onnx")).notes
    assert "Assumed wespeaker" in features and "16,000 Hz" in rate
    with pytest.raises(InputError, match="does not fit waveform features"):
        chosen(path, audio_features="waveform")
    with pytest.raises(InputError, match=r"does not say\. Give --audio-features"):
        chosen(backbone(path, "x"))
    with pytest.raises(InputError, match=r"cannot compute .* blackman window"):
        chosen(backbone(path, framework="nemo", window_type="blackman"))
    with pytest.raises(InputError, match="damaged"):
        chosen(backbone(path, sample_rate="fast"))
    other = {"feature_extractor_type": "ASTFeatureExtractor", "sampling_rate": RATE}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(other))
    with pytest.raises(InputError, match="asks for ASTFeatureExtractor"):
        chosen(backbone(path))


def test_mixed_precision_leaves_the_front_end_alone(tmp_path):
    """Kaldi's energies pass float16's range."""
    model = chosen(path := backbone(tmp_path / "m.onnx")).attached(read_model(path))
    single, half = (
        create_session(each).run(None, {"waveform": WAVE[None]})[0]
        for each in (model, with_half_products(model))
    )
    np.testing.assert_allclose(half, single, atol=0.01 * single.max())


def test_the_stored_record_opens_and_is_written_the_same(tmp_path):
    found = chosen(path := backbone(tmp_path / "m.onnx"))
    model = found.attached(read_model(path))
    assert json.loads(found.metadata()["preprocessing"]) == json.loads(STORED.read_text())
    onnx.helper.set_model_props(model, {"preprocessing": STORED.read_text()})
    assert load_preprocessor(model) == found
    onnx.helper.set_model_props(model, {"preprocessing": STORED.read_text().replace("160,", "0,")})
    with pytest.raises(InputError, match="damaged"):
        load_preprocessor(model)
