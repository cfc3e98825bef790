"""A checkpoint of several ranks: a file of centres from each, in a folder beside the main file.

The main file names the set of parts. It is replaced last, so a set counts only once it is whole.
"""

import re
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from arctune.data.records import fits
from arctune.errors import ArctuneError, InputError
from arctune.model.export import CENTRES
from arctune.train.checkpoint import Checkpoint, damaged
from arctune.train.distributed.world import World

_SET_NAME = re.compile("[0-9a-f]{16}")
_WHERE = "for a checkpoint"


def save(checkpoint: Checkpoint, path: Path, world: World) -> None:
    if world.size == 1:
        checkpoint.save(path)
        return remove_parts(path)
    name = world.all_gather(secrets.token_hex(8), _WHERE)[0]
    own = {key: value for key, value in checkpoint.tensors.items() if _is_per_class(key)}
    file = _part_path(path, name, world.rank)
    counts = _all_or_none(world, name, path, lambda: _save_part(file, name, world.rank, own))

    def commit() -> int:
        if world.rank == 0:
            for rank in range(world.size):
                if not (part := _part_path(path, name, rank)).is_file():
                    raise ArctuneError(
                        f"Rank 0 cannot see {part}. All ranks must share its folder."
                    )
            rest = {key: value for key, value in checkpoint.tensors.items() if key not in own}
            replace(checkpoint, tensors=rest, parts={"set": name, "rows": counts}).save(path)
            remove_parts(path, keep=name)
        return 0

    _all_or_none(world, name, path, commit)


def _save_part(file: Path, name: str, rank: int, tensors: dict[str, np.ndarray]) -> int:
    with suppress(OSError):  # saving says why
        file.parent.mkdir(parents=True, exist_ok=True)
    Checkpoint({"set": name, "rank": rank}, {}, tensors).save(file)
    return len(tensors[CENTRES])


def _all_or_none(world: World, name: str, path: Path, write: Callable[[], int]) -> list[int]:
    """Every rank's result. If one rank cannot write, all raise its error, and the set goes."""
    result: int | ArctuneError
    try:
        result = write()
    except ArctuneError as error:
        result = error
    results = world.all_gather(result, _WHERE)
    for failure in results:
        if isinstance(failure, ArctuneError):
            shutil.rmtree(_folder(path) / name, ignore_errors=True)
            raise failure
    return [count for count in results if isinstance(count, int)]


def own_tensors(checkpoint: Checkpoint, path: Path, rows: range | None) -> dict[str, np.ndarray]:
    """Its tensors with only `rows` of the centres, or all, however many ranks wrote it."""
    tensors = checkpoint.tensors
    if not checkpoint.parts:
        if rows:
            for key in filter(_is_per_class, tensors):
                tensors[key] = tensors[key][rows.start : rows.stop].copy()
        return tensors
    name, counts = checkpoint.parts.get("set", ""), checkpoint.parts.get("rows", [])
    if not (fits(name, str) and _SET_NAME.fullmatch(name) and fits(counts, list[int]) and counts):
        raise damaged(path, "it does not name its parts")
    rows, end = rows or range(sum(counts)), 0
    if min(counts) < 1 or max(counts) > 2 * min(counts) or rows.stop > sum(counts):
        raise damaged(path, f"its parts cannot have {counts} rows")
    layouts = None
    for rank, count in enumerate(counts):
        start, end = end, end + count
        first, last = max(start, rows.start), min(end, rows.stop)
        if first >= last:
            continue
        part = _load_part(path, name, rank)
        found = {key: (x.dtype, x.shape[1:]) for key, x in part.items() if x.shape[:1] == (count,)}
        if len(found) < len(part) or found != (layouts := layouts or found):
            raise damaged(path, f"the tensors of its part {rank} do not fit")
        for key, value in part.items():
            if key not in tensors:
                tensors[key] = np.empty((len(rows), *value.shape[1:]), value.dtype)
            tensors[key][first - rows.start : last - rows.start] = value[
                first - start : last - start
            ]
    return tensors


def remove_parts(path: Path, keep: str = "") -> None:
    for folder in _folder(path).glob("*"):
        if _SET_NAME.fullmatch(folder.name) and folder.name != keep:
            shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        _folder(path).rmdir()  # only if it is empty


def _is_per_class(key: str) -> bool:
    """The centres, their optimiser's state and their best epoch's values."""
    return CENTRES in key


def _folder(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(f"{path.name}.parts")


def _part_path(path: Path, name: str, rank: int) -> Path:
    return _folder(path) / name / f"{rank}.safetensors"


def _load_part(path: Path, name: str, rank: int) -> dict[str, np.ndarray]:
    file = _part_path(path, name, rank)
    if not file.is_file():
        raise InputError(f"The checkpoint {path} lacks its part {file}.")
    part = Checkpoint.load(file)
    part.require_run({"set": name, "rank": rank}, file)
    return part.tensors
