"""The front ends of Whisper, wav2vec2 and NeMo, against transformers."""

import numpy as np
import pytest

from support.sound import RATE, features, noisy_voice

transformers = pytest.importorskip("transformers", reason="needs transformers")
audio_utils = pytest.importorskip("transformers.audio_utils", reason="needs transformers")

WAVE = noisy_voice(1, 0.5031) + np.float32(0.01)


@pytest.mark.parametrize(("bins", "repeats"), [(80, 1), (128, 61)])
def test_whispers_mels_are_those_of_transformers(bins, repeats):
    wave, extractor = np.tile(WAVE, repeats), transformers.WhisperFeatureExtractor(bins)
    expected = extractor(wave, sampling_rate=RATE).input_features[0]
    got = features("whisper", wave, bins=bins, samples=30 * RATE)
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_the_waveform_is_normalised_as_in_transformers():
    expected = transformers.Wav2Vec2FeatureExtractor()(WAVE, sampling_rate=RATE).input_values
    np.testing.assert_allclose(features("wav2vec2", WAVE), expected, atol=1e-5)


@pytest.mark.parametrize("samples", [len(WAVE), 8000])
def test_nemos_mels_are_those_of_transformers_port_of_librosa(samples):
    wave = WAVE[:samples].astype(float)
    emphasised = np.r_[wave[0], wave[1:] - 0.97 * wave[:-1]]
    filters = audio_utils.mel_filter_bank(257, 80, 0, RATE / 2, RATE, "slaney", "slaney")
    window = np.pad(np.hanning(400), 56)
    mels = audio_utils.spectrogram(emphasised, window, 512, 160, power=2, mel_filters=filters)
    logs = np.log(mels + 2.0**-24)
    expected = (logs - logs.mean(1, keepdims=True)) / (logs.std(1, ddof=1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(features("nemo", WAVE[:samples]), expected, atol=1e-3)
