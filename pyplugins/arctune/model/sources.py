"""The files that make up a backbone: no output may replace them, and a device needs them."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from arctune.data import PreprocessOptions, find_backbone, pretrained, sentence_files
from arctune.data.backbones import Location, ModelFiles
from arctune.data.modalities.text import tokenizer_file
from arctune.errors import InputError
from arctune.model.publisher import WEIGHTS_FILE
from arctune.utils.external_data import data_files
from arctune.utils.files import draft_folder, remove_drafts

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
    for place, converts in ((location, True), (tokenizer, False)):
        if files := place and ModelFiles(place, converts):
            found += [*files.originals(), *map(files.find, _settings_names(files))]
    return list(dict.fromkeys(filter(None, found)))


def check_not_backbone(destinations: Iterable[Path | None], location: Location | None) -> None:
    """Refuses a new file that would take the place of the model in the backbone's folder."""
    for path in filter(None, destinations):
        if location is not None and ModelFiles(location).would_take(path):
            raise InputError(
                f"Cannot write {path}: the next run would take it for the backbone in {location}. "
                "Write it outside that folder."
            )


def _settings_names(files: ModelFiles) -> list[str]:
    names = list(_SETTINGS_FILES)
    for module in sentence_files.modules(files):
        weights = [WEIGHTS_FILE] if module.kind == "Dense" else []
        names += map(module.file, (*_SETTINGS_FILES, *weights))
    return names


def copy_backbone(location: Location, folder: Path) -> Path:
    """Fills a new or empty folder with the backbone, and returns its model, which comes last."""
    out = folder.expanduser()
    remove_drafts(written := out / pretrained.MODEL_FILE)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"Cannot write {folder}: it exists, and is not an empty folder.")
    if not out.parent.is_dir():
        raise InputError(f"Cannot write {folder}: the folder {out.parent} does not exist.")
    files = ModelFiles(location)
    model = files.model()
    names = (*_settings_names(files), "config.yaml", "model_config.yaml", pretrained.RECORD_FILE)
    wanted = {name: files.find(name) for name in names}
    wanted["tokenizer.json"] = tokenizer_file(location, None)
    wanted |= {str(data.relative_to(model.parent)): data for data in data_files(model)}
    wanted[pretrained.MODEL_FILE] = model
    out.mkdir(exist_ok=True)
    # The folder itself stays, as it may be a mount point or a shell's working folder.
    with draft_folder(written) as draft:
        for name, file in wanted.items():
            if file:
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, draft / name)
        for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == written.name):
            entry.rename(out / entry.name)
    return written
