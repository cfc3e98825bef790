"""`arctune predict`."""

from __future__ import annotations

import argparse
import csv
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any

import numpy as np

from arctune.cli import model_flags
from arctune.data import Dataset
from arctune.data.modalities import MODALITIES
from arctune.errors import InputError
from arctune.inference import Prediction
from arctune.report.escaping import printable, spreadsheet_text
from arctune.utils.files import replacing

Writer = Callable[[str, Prediction], object]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_flags(parser, "a file, a folder of images or one image")
    add = parser.add_argument
    add("--text", action="append", help="classify this text; may be given many times")
    add("--top", type=int, default=1, metavar="K", help="classes to list for each input (1)")
    add("--out", type=Path, metavar="FILE", help="write here: .tsv, .json, .jsonl, or else CSV")
    add("--embeddings", type=Path, metavar="FILE.npy", help="also write the unit embeddings")


def run(args: argparse.Namespace) -> None:
    if (args.data is None) == (args.text is None):
        raise InputError("Give either DATA or --text.")
    outputs = [args.out, args.embeddings]
    model_flags.check_outputs(args, outputs)
    args.quiet |= args.out is None and sys.stdout.isatty()
    model = model_flags.open_model(args)
    data = model_flags.open_data(args, model, outputs, labelled=False, source=args.text)
    with ExitStack() as files:
        output, vectors = sys.stdout, None
        if args.out:
            draft = files.enter_context(replacing(args.out))
            output = files.enter_context(
                draft.open("w", encoding="utf-8", errors="backslashreplace", newline="")
            )
        if args.embeddings:
            vectors = files.enter_context(
                files.enter_context(replacing(args.embeddings)).open("wb")
            )
        suffix = args.out.suffix.lower() if args.out else ""
        write = files.enter_context(_writer(output, suffix, args.json))
        predictions = zip(_input_names(data), model.stream(data, args.top), strict=True)
        for row, (name, prediction) in enumerate(predictions):
            write(name, prediction)
            if vectors is not None:
                if row == 0:
                    shape = (len(data), len(prediction.embedding))
                    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(vectors, header)
                vectors.write(prediction.embedding.astype("<f4").tobytes())


def _input_names(data: Dataset) -> Iterator[str]:
    """The texts, the images' paths, or where each vector is in its file."""
    for rows in data.batches(256):
        yield from MODALITIES[data.kind].shown(data, rows)


def _fields(name: str, prediction: Prediction) -> dict[str, Any]:
    fields: dict[str, Any] = {"input": name}
    for rank, (label, score) in enumerate(zip(prediction.classes, prediction.scores, strict=True)):
        suffix = f"_{rank + 1}" if rank else ""
        fields |= {f"class{suffix}": label, f"score{suffix}": round(score, 6)}
        fields.setdefault("accepted", prediction.accepted)
    return fields


def _writer(output: IO[str], suffix: str, as_json: bool) -> AbstractContextManager[Writer]:
    """`--json` means JSON Lines under any name, as the scripts that pass it expect."""
    if as_json or suffix in (".jsonl", ".ndjson"):
        return nullcontext(_json_lines_writer(output))
    if suffix == ".json":
        return _json_list_writer(output)
    return nullcontext(_table_writer(output, "\t" if suffix in (".tsv", ".tab") else ","))


@contextmanager
def _json_list_writer(output: IO[str]) -> Iterator[Writer]:
    separators = chain(["\n"], repeat(",\n"))
    output.write("[")
    yield lambda name, best: output.write(next(separators) + json.dumps(_fields(name, best)))
    output.write("\n]\n")


def _json_lines_writer(output: IO[str]) -> Writer:
    return lambda name, prediction: print(json.dumps(_fields(name, prediction)), file=output)


def _table_writer(output: IO[str], delimiter: str) -> Writer:
    # Quoting every text keeps it in one cell where a spreadsheet splits at semicolons.
    table = csv.writer(
        output, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
    )
    shown = printable if output.isatty() else str
    started = False

    def write(name: str, prediction: Prediction) -> None:
        nonlocal started
        fields = _fields(name, prediction)
        if not started:
            print(delimiter.join(fields), file=output)
            started = True
        table.writerow(
            spreadsheet_text(shown(cell)) if isinstance(cell, str) else cell
            for cell in fields.values()
        )

    return write
