"""One module for each kind of input, and their table."""

from arctune.data.dataset import Kind
from arctune.data.modalities.audio import AudioPreprocessor
from arctune.data.modalities.features import FeaturePreprocessor
from arctune.data.modalities.images import ImagePreprocessor
from arctune.data.modalities.text import TextPreprocessor
from arctune.data.preprocessor import Preprocessor

# A model is taken for the first kind that recognises it.
MODALITIES: dict[Kind, type[Preprocessor]] = {
    cls.kind: cls
    for cls in (ImagePreprocessor, AudioPreprocessor, TextPreprocessor, FeaturePreprocessor)
}
