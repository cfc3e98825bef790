import json
import shutil
from pathlib import Path

from support import sound


def prepare():
    """A folder is found before a Hugging Face id of the same name."""
    folder = Path("facebook/wav2vec2-base-960h")
    sound.backbone(folder / "model.onnx", "input_values", ("B", "T"))
    config = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": sound.RATE}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    sound.backbone(Path("wespeaker.onnx"))
    shutil.copy(sound.speakers(Path("clips"), 1) / "s0" / "0.wav", "call.wav")
    sound.speakers(Path("newcomers"), 2, [3])
