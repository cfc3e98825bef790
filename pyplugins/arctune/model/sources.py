"""The files that make up a backbone, which no output may replace."""

from pathlib import Path

from arctune.data import PreprocessOptions, find_backbone, sentence_files
from arctune.data.backbones import Location, ModelFiles
from arctune.data.modalities.text import tokenizer_file
from arctune.model.publisher import WEIGHTS_FILE
from arctune.utils.external_data import data_files

_SETTINGS_FILES = (
    *("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json"),
    *sentence_files.SETTINGS_FILES,
)


def backbone_files(location: Location | None, options: PreprocessOptions | None) -> list[Path]:
    """The files here that opening a backbone may read. One on the Hub is fetched."""
    tokenizer = options.tokenizer if options else None
    found = [tokenizer_file(location, tokenizer)]
    if location is not None:
        model = find_backbone(location)
        found += [model, *data_files(model)]
    for files in map(ModelFiles, filter(None, (location, tokenizer))):
        found += map(files.find, _SETTINGS_FILES)
        for module in sentence_files.modules(files):
            weights = [WEIGHTS_FILE] if module.kind == "Dense" else []
            found += (files.find(module.file(name)) for name in (*_SETTINGS_FILES, *weights))
    return list(dict.fromkeys(filter(None, found)))
