"""A good file for each reader, damaged in one place."""

import csv
import io
import json
from pathlib import Path

import numpy as np

import arctune
from arctune.data import ReadOptions, make_preprocessor, open_dataset
from robustness.properties import altered, damaged, pick, write
from support import training

ROWS = 24
X = np.random.default_rng(0).integers(-400, 400, (ROWS, 4)) / np.float32(16)
Y = np.array(["cat", "dog", "\xe9mu"] * (ROWS // 3))
TEXTS = [f'w{row}, "w2" and w{row % 5}' if row % 4 else f"w{row} w3" for row in range(ROWS)]


def _table(header, rows, encoding="utf-8", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue().encode(encoding)


def _saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


_TEXT_ROWS = list(zip(TEXTS, Y.tolist(), strict=True))
_NUMBER_ROWS = [[*x, y] for x, y in zip(X.tolist(), Y.tolist(), strict=True)]
_COLUMNS = ["a", "b", "c", "d", "label"]
_TEXT_ITEMS = [{"text": text, "label": label} for text, label in _TEXT_ROWS]
_VECTOR_ITEMS = [{"embedding": row[:-1], "label": row[-1]} for row in _NUMBER_ROWS]


def _json_lines(items):
    return "".join(json.dumps(item) + "\n" for item in items).encode()


TABLES = {
    "texts.csv": _table(["text", "label"], _TEXT_ROWS),
    "texts.tsv": _table(["text", "label"], _TEXT_ROWS, "utf-16", delimiter="\t"),
    "texts.jsonl": _json_lines(_TEXT_ITEMS),
    "texts.json": json.dumps(_TEXT_ITEMS, indent=1).encode(),
    "numbers.csv": _table(_COLUMNS, _NUMBER_ROWS),
    "commas.csv": _table(_COLUMNS, _NUMBER_ROWS, "cp1252", delimiter=";").replace(b".", b","),
    "packed.csv": _table(["embedding", "label"], [item.values() for item in _VECTOR_ITEMS]),
    "vectors.jsonl": _json_lines(_VECTOR_ITEMS),
}
_X = X.astype(np.float32)
ARRAYS = {
    "plain.npz": _saved(np.savez, x=_X, y=Y),
    "packed.npz": _saved(np.savez_compressed, x=_X, y=np.arange(ROWS) % 3, classes=Y[:3]),
    "rows.npy": _saved(np.save, _X),
    "columns.npy": _saved(np.save, np.asfortranarray(X)),
    "rows_labels.npy": _saved(np.save, Y),
    "columns_labels.txt": "\n".join(Y).encode(),
}


def _read(name, named, **options):
    """All inputs and labels, or None for a refusal that names the file."""
    try:
        data = open_dataset(name, options=ReadOptions(**options))
        inputs = data.inputs(slice(None))
    except arctune.InputError as error:
        assert named in str(error) and len(str(error)) < 1500, error
        return None
    assert len(inputs) == len(data.labels) == len(data) > 0
    assert data.kind != "features" or np.isfinite(inputs).all()
    return inputs, [data.classes[label] for label in data.labels], data.notes


def damaged_tables():
    """Damage below the header changes no row but those that it touches, unless a note says so."""

    def check(rng):
        name, skip = pick(rng, TABLES), rng.random() < 0.3
        good = TABLES[name]
        bad = damaged(rng, good, start=pick(rng, [0, 60, 60]))
        write(name, bad)
        if not (read := _read(name, name, skip_bad_rows=skip)):
            return "refused"
        if bad[:60] != good[:60]:
            return "another header"
        rows = [
            (x if isinstance(x, str) else x.tolist(), y) for x, y in zip(*read[:2], strict=True)
        ]
        truth = _TEXT_ROWS if "texts" in name else [(row[:-1], row[-1]) for row in _NUMBER_ROWS]
        intact = sum(row in rows for row in truth)
        least = len(rows) - 1 if good.startswith(bad) else ROWS - 2
        assert intact >= least or read[2], f"{name} has {intact} of its rows left: {bad}"
        return "read"

    return check


def odd_json_values():
    def check(rng):
        items = list(pick(rng, [_TEXT_ITEMS, _VECTOR_ITEMS])[: pick(rng, [1, 2, ROWS])])
        for place in rng.integers(len(items), size=pick(rng, [1, 3])):
            items[place] = altered(rng, items[place])
        write("a.json", pick(rng, [_json_lines(items), json.dumps(items).encode()]))
        return "read" if _read("a.json", "a.json") else "refused"

    return check


def damaged_arrays():
    """An archive has checksums, so what is read from it is what was written."""

    def check(rng):
        for name, good in ARRAYS.items():
            write(name, good)
        name = pick(rng, ARRAYS)
        write(name, damaged(rng, ARRAYS[name]))
        stem = Path(name).stem.removesuffix("_labels")
        if not (read := _read(name if name.endswith("npz") else f"{stem}.npy", stem)):
            return "refused"
        if name.endswith("npz"):
            assert np.array_equal(read[0], X) and read[1] == Y.tolist(), name
        return "read"

    return check


def odd_arrays():
    """Whole files and arrays in memory, of every type and of few or no elements."""
    types = [*"?bBiQefdgFD", ">f4", ">i2", "U3", "S3", "U0", "V4", "M8[s]", "m8[s]", "f4,i4", "O"]

    def array(rng, *shapes):
        values = rng.integers(3, size=pick(rng, shapes)).astype(pick(rng, ["f", pick(rng, types)]))
        return np.asfortranarray(values) if values.ndim and rng.random() < 0.3 else values

    def check(rng):
        arrays = {"x": array(rng, *[(4, 3)] * 5, (4, 2, 1), (4,), (), (0, 3), (4, 0), (5, 3))}
        arrays["y"] = array(rng, *[(4,)] * 5, (4, 1), (4, 3), (4, 0), (), (0,), (4, 1, 1))
        if rng.random() < 0.3:
            arrays["classes"] = array(rng, (3,), (0,), (), (3, 1), (1,))
        if rng.random() < 0.5:
            return "read" if _read((arrays["x"], arrays["y"]), "") else "refused"
        write("odd.npz", _saved(np.savez, **arrays))
        return "read" if _read("odd.npz", "odd.npz") else "refused"

    return check


def damaged_images():
    from PIL import Image

    pixels = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    image, exif, files = Image.fromarray(pixels), Image.Exif(), {}
    exif.update({0x0112: 6, 0x010F: "maker", 0x011A: 72.0})  # turned, by whom, at what resolution
    Image.init()
    for kind in {"JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"} & set(Image.SAVE):
        for mode in ("RGB", "L"):
            file = io.BytesIO()
            image.convert(mode).save(file, kind, exif=exif)
            files[f"photos/a/{mode}.{kind.lower()}"] = file.getvalue()
    Path("photos/a").mkdir(parents=True)
    image.save("photos/a/good.png")
    backbone = training.cnn()

    def check(rng):
        path, skip = Path(name := pick(rng, sorted(files))), rng.random() < 0.5
        write(path, damaged(rng, files[name]))
        try:
            data = open_dataset("photos", options=ReadOptions(skip_bad_rows=skip))
            (values,) = make_preprocessor(backbone, data).feeds(data, slice(None)).values()
        except arctune.InputError as error:
            assert name in str(error) and not skip, error
            return "refused"
        finally:
            path.unlink()
        assert np.isfinite(values).all() and (len(data) == 2 or name in data.notes[0])
        return "read" if len(data) == 2 else "skipped"

    return check
