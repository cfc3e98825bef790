"""Finds the class centres among a checkpoint's files and tensors, and reads them."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import ml_dtypes
import numpy as np

from arctune.errors import InputError
from arctune.importers.heads.contents import Contents, read_contents
from arctune.importers.heads.torch_file import Stored

ROWS, COLUMNS = "classes-by-width", "width-by-classes"

# InsightFace saves each rank's run of the classes: file name -> the tensor in it.
_RANK_FILES = {
    r"checkpoint_gpu_(\d+)\.pt": "state_dict_softmax_fc.weight",
    r"softmax_fc_gpu_(\d+)\.pt": "weight",
    r"rank[_:](\d+)_softmax_weight\.pt": "",
}
_USUAL_NAMES = re.compile(r"(.*\.)?(W|proxies|state_dict_softmax_fc\.weight)")


@dataclass(frozen=True)
class Found:
    """`parts` are stacked in order. `first` is the first file."""

    first: Contents
    paths: list[Path]
    key: str
    parts: list[Stored]
    from_insightface: bool

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    def __str__(self) -> str:
        ranks = f" and {len(self.parts) - 1} more ranks" if len(self.parts) > 1 else ""
        tensor = f"{self.key!r} in " if self.key else ""
        return f"{tensor}{self.first.path}{ranks}"

    def read(self, layout: str) -> np.ndarray:
        """float32 [centres, width]."""
        centres = np.empty(self.shape if layout == ROWS else self.shape[::-1], np.float32)
        stacked, start = centres if layout == ROWS else centres.T, 0
        with np.errstate(over="ignore", invalid="ignore"):
            for part in self.parts:
                stacked[start : start + part.shape[0]] = part.read()
                start += part.shape[0]
            finite = np.isfinite(np.einsum("ij,ij->i", centres, centres))
        if not finite.all():
            raise InputError(f"Centre {finite.argmin()} of {self} has no finite length.")
        return centres


def find_centres(path: Path, key: str | None) -> Found:
    if path.name.endswith("_softmax_weight_mom.pt"):
        raise InputError(f"{path} holds momentum. The centres are in the file without '_mom'.")
    paths, rank_key = _rank_files(path)
    files = [read_contents(file) for file in paths]
    if key is None:
        key = _usual_key(files[0]) if rank_key is None else rank_key
    parts = [_matrix(contents, key) for contents in files]
    if len(files) > 1:
        _check_one_run(files, parts)
    from_insightface = rank_key is not None or "state_dict_softmax_fc" in key
    return Found(files[0], paths, key, parts, from_insightface)


def _rank_files(path: Path) -> tuple[list[Path], str | None]:
    """All ranks' files in order, if `path` is one of them or their folder."""
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    folder, runs = path if path.is_dir() else path.parent, []
    for pattern, key in _RANK_FILES.items():
        if path.is_dir() or re.fullmatch(pattern, path.name):
            ranks = [(m, f) for f in folder.iterdir() if (m := re.fullmatch(pattern, f.name))]
            runs += [(sorted((int(m[1]), file) for m, file in ranks), key)] if ranks else []
    if not runs and path.is_dir():
        raise InputError(
            f"{path} has no checkpoint_gpu_N.pt, softmax_fc_gpu_N.pt or rank_N_softmax_weight.pt. "
            "arcface_torch saves the centres only with config.save_all_states = True. For another "
            "kind of checkpoint, name its file."
        )
    if len(runs) > 1:
        names = " and ".join(files[0][1].name for files, _ in runs)
        raise InputError(f"{path} has both {names}. Name the one to read.")
    if not runs:
        return [path], None
    files, key = runs[0]
    for expected, (rank, file) in enumerate(files):
        if rank != expected:
            raise InputError(
                f"Expected the file of rank {expected} in {folder}, found {file.name}."
            )
    return [file for _, file in files], key


def _check_one_run(files: list[Contents], parts: list[Stored]) -> None:
    """A run on fewer GPUs leaves an earlier run's higher ranks in the folder."""
    classes, width = parts[0].shape
    for (_, before), (contents, part) in pairwise(zip(files, parts, strict=True)):
        steps = [file.numbers.get("global_step") for file in (files[0], contents)]
        if part.shape[1] != width or not classes - 1 <= part.shape[0] <= before.shape[0]:
            reason = f"their shapes are {list(parts[0].shape)} and {list(part.shape)}"
        elif steps[0] != steps[1]:
            reason = f"they were saved at steps {steps[0]} and {steps[1]}"
        else:
            continue
        raise InputError(f"{files[0].path} and {contents.path} are not of one run: {reason}.")


def _is_matrix(tensor: Stored) -> bool:
    is_float = tensor.dtype.kind == "f" or tensor.dtype == ml_dtypes.bfloat16
    return is_float and len(tensor.shape) == 2 and min(tensor.shape) > 0


def _usual_key(contents: Contents) -> str:
    """A lone matrix among other tensors is not taken: it is as likely a backbone's last layer."""
    names = list(contents.tensors)
    usual = [n for n in names if _USUAL_NAMES.fullmatch(n) and _is_matrix(contents.tensors[n])]
    if len(names) == 1 or len(usual) == 1:
        return (usual or names)[0]
    raise InputError(
        f"Cannot tell which tensor of {contents.path} holds the class centres, if any does. "
        f"{_choices(contents)}"
    )


def _matrix(contents: Contents, key: str) -> Stored:
    tensor = contents.tensors.get(key)
    if tensor is None:
        raise InputError(f"{contents.path} has no tensor {key!r}. {_choices(contents)}")
    if not _is_matrix(tensor):
        raise InputError(
            f"{f'{key!r} in ' if key else ''}{contents.path} is {tensor.dtype} "
            f"{list(tensor.shape)}; class centres are a floating-point matrix."
        )
    return tensor


def _choices(contents: Contents, most: int = 8) -> str:
    """A head comes after its backbone, and before any optimizer's state."""
    names = [name for name, tensor in contents.tensors.items() if _is_matrix(tensor)]
    names = [name for name in names if "optim" not in name] or names
    shown = ", ".join(f"{name!r} {list(contents.tensors[name].shape)}" for name in names[-most:])
    if not names:
        return "It has no floating-point matrix."
    return f"Name one with --key: {shown}{', or an earlier one' * (len(names) > most)}."
