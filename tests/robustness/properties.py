"""Runs a property over many seeds, and makes the damage that the properties share."""

import copy
import faulthandler
import json
import os
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest

from robustness.effort import seeds
from support.isolation import isolated

_SECONDS_FOR_A_SEED = 60
ODD_VALUES = [None, True, -1, 0, 1, 3, 0.5, 10**6, 2**63, 1e300, float("nan"), "", "x", "../x"]
ODD_VALUES += [[], [0], ["x", "x"], [[1]], {}, {"x": 1}]
_ODD_BYTES = [b"\0", b"\xff" * 8, b"\0" * 8, b"\xff\xff\xff\x7f", b"\n", b"\r", b"\xef\xbb\xbf"]
_ODD_BYTES += [*b"\" ' , ; \\ [ ] { } - . e999 nan null \\ud800 \xc3\xa9".split(), b"9" * 5000]


def holds(make_property, count, *arguments):
    """`make_property(*arguments)` gives a function of a generator, which names its outcome.

    Returns the outcomes that occurred, so that a test can tell that it reached each.
    """
    chosen = seeds(count)
    outcomes, failures = isolated(_try, make_property, chosen, arguments, seconds=600 + len(chosen))
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    return outcomes


def _try(make_property, chosen, arguments):
    outcomes, failures = set(), {}
    warnings.simplefilter("error", RuntimeWarning)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        check = make_property(*arguments)
        for seed in chosen:
            print(seed, end=" ", flush=True)  # the last one names a crash or a hang
            faulthandler.dump_traceback_later(_SECONDS_FOR_A_SEED, exit=True, file=2)
            try:
                outcomes.add(check(np.random.default_rng(seed)))
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                ours = [frame for frame in frames if "arctune" in Path(frame.filename).parts]
                last = (ours or frames)[-1]
                place = f"{Path(last.filename).name}:{last.lineno}"
                text = f"seed {seed}, {place}: {type(error).__name__}: {str(error)[:600]}"
                failures.setdefault((type(error), place), text)
    return outcomes, list(failures.values())


def pick(rng, values):
    return list(values)[rng.integers(len(values))]


def write(path, data):
    """As a new file: ext4 waits for the disk when one is overwritten."""
    Path(path).unlink(missing_ok=True)
    Path(path).write_bytes(data)


def damaged(rng, data, start=0):
    """The bytes with one fault, at `start` or later, and often in a header or a trailer."""
    size = len(data)
    low, high = pick(rng, [(start, size)] * 2 + [(start, start + 150), (size - 150, size)])
    at, length = rng.integers(max(low, start), min(high, size)), rng.integers(1, 9)
    odd = pick(rng, _ODD_BYTES)
    before, after = data[:at], data[at:]
    return pick(
        rng,
        [
            before,
            before + bytes([after[0] ^ 1 << int(rng.integers(8))]) + after[1:],
            before + rng.bytes(1) + after[1:],
            before + odd[:8] + after[len(odd[:8]) :],
            before + odd + after,
            before + after[length:],
            before + after[:length] + after,
        ],
    )


def altered(rng, value):
    """A JSON value with one part removed, added, or replaced by something odd."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.05:
        return pick(rng, ODD_VALUES)
    value = copy.copy(value)
    key = pick(rng, value if isinstance(value, dict) else range(len(value)))
    if (draw := rng.random()) < 0.15:
        del value[key]
    elif draw < 0.2:
        value = value | {"extra": 1} if isinstance(value, dict) else [*value, value[key]]
    else:
        value[key] = altered(rng, value[key])
    return value


def altered_json(rng, text):
    return json.dumps(altered(rng, json.loads(text)))
