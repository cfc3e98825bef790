"""Finding which column holds the inputs and which the labels."""

from __future__ import annotations

from collections.abc import Sequence

from arctune.data.column_names import column_key, column_order
from arctune.data.labels import clean_name, listed, shown
from arctune.errors import InputError


def _tiers(*tiers: str) -> tuple[frozenset[str], ...]:
    return tuple(frozenset(tier.split()) for tier in tiers)


# A name in an earlier tier wins. Two names in one tier are ambiguous.
LABEL_NAMES = _tiers(
    "labeltext labelname classname categoryname intentname",
    "label labels class category intent target targets y ytrain ytest yval",
    "labelid classid categoryid identity speaker speakerid person species topic tag "
    "kategorie klasse catégorie categorie classe categoría categoria clase étiquette etiqueta",
)
TEXT_NAMES = _tiers(
    "text texts texte texto testo tekst",
    "sentence utterance query question message input content document review comment body "
    "phrase example prompt x",
    "description title",
)
IMAGE_NAMES = _tiers("image img imagepath path file filename filepath photo picture")
AUDIO_NAMES = _tiers(
    "audio audiopath audiofile audiofilepath sound wav wavpath clip recording",
    "path file filename filepath fname slicefilename",
)
VECTOR_NAMES = _tiers(
    "x xtrain xtest xval features feature embeddings embedding vectors vector",
    "data inputs input images",
)
ID_NAMES = _tiers("id index idx row rowid unnamed0 uuid")


def is_named(name: str, tiers: Sequence[frozenset[str]]) -> bool:
    return any(column_key(name) in tier for tier in tiers)


def named_column(names: Sequence[str], wanted: str, source: str) -> int:
    """Find the column that the user asked for, by name or by position from 1."""
    for key in (clean_name, column_key):
        found = [i for i, name in enumerate(names) if key(name) == key(wanted) != ""]
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(
                f"{source} has {len(found)} columns named {shown(wanted)}; give its position: "
                + " or ".join(str(i + 1) for i in found[:8])
            )
    if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
        return int(wanted) - 1
    raise InputError(f"{source} has no column {shown(wanted)}; it has {listed(names)}")


def obvious_column(
    names: Sequence[str],
    among: Sequence[int],
    tiers: Sequence[frozenset[str]],
    source: str,
    flag: str,
) -> int | None:
    """Find the one column with a usual name, if there is one."""
    keys = {i: column_key(names[i]) for i in among}
    for tier in tiers:
        found = [i for i in among if keys[i] in tier]
        if len(found) == 1:
            return found[0]
        if found:
            choices = listed([names[i] for i in found])
            raise InputError(f"{source}: more than one column fits ({choices}); choose with {flag}")
    return None


def known_columns(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Find the columns that a model was trained on; none if any of them is missing."""
    try:
        return column_order(names, wanted, "") or list(range(len(wanted)))
    except InputError:
        return []
