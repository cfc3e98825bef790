"""Whatever is public stays for ever, and `public_surface.txt` lists it, a fact on each line.

`python tests/test_public.py` adds the lines of what is new. It removes none: a line that no longer
holds is a promise that was broken.
"""

import argparse
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import re
from pathlib import Path

import pytest

import arctune
from arctune import cli
from arctune.ops.table import OPS
from arctune.train.settings import Settings
from support.commands import command_parsers

PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = ["", ".autodiff", ".data", ".inference", ".ops", ".ops.reference", ".report", ".runtime"]
MODULES += [".tensorrt"]
OPTIONAL_MODULES = {".script": "onnxscript", ".torch": "torch"}
_SPECIAL = {"__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__dlpack__"}
_SPECIAL |= {"__cuda_array_interface__"}


def _shown(default):
    return re.sub(r"<.* object at \w+>", "...", repr(default))


def _parameters(name, function):
    """A line for each, so that a new keyword leaves the other lines as they are."""
    yield f"{name}()"
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, p in enumerate(given):
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        place = "" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else f"{position}: "
        default = "" if p.default is p.empty else f"={_shown(p.default)}"
        if not p.name.startswith("_"):
            yield f"{name}({place}{stars}{p.name}{default})"


def _facts(name, value):
    if inspect.isroutine(value):
        yield from _parameters(name, value)
        return
    yield f"{name} = {value!r}" if isinstance(value, str | int) else name
    if not inspect.isclass(value):
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("arctune")]
    if issubclass(value, BaseException):
        yield from (f"{name} is {base.__name__}" for base in value.__mro__[1:-2])
    elif any("__init__" in vars(base) for base in ours):
        yield from _parameters(name, value)
    if dataclasses.is_dataclass(value):
        yield from (f"{name}.{f.name}" for f in dataclasses.fields(value) if f.name[0] != "_")
    for member in {member for base in ours for member in vars(base)}:
        if member[0] != "_" or member in _SPECIAL:
            found = getattr(value, member)
            is_method = inspect.isfunction(found) or inspect.ismethod(found)
            yield from _parameters(f"{name}.{member}", found) if is_method else [f"{name}.{member}"]


def _flags(command, parser):
    yield f"$ {command}"
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        takes = {None: " VALUE", 0: ""}.get(action.nargs, f" VALUE{action.nargs}")
        for flag in action.option_strings or [f"#{positionals.index(action) + 1}"]:
            yield f"$ {command} {flag}{takes}{' (required)' * action.required}"
            yield from (f"$ {command} {flag} {choice}" for choice in action.choices or ())
            if action.default not in (None, False, [], argparse.SUPPRESS):
                yield f"$ {command} {flag} is {action.default!r} by default"


def _absent_modules():
    absent = [m for m, need in OPTIONAL_MODULES.items() if not importlib.util.find_spec(need)]
    return tuple(f"arctune{module}" for module in absent)


@functools.cache
def surface():
    lines, seen = set(), {}
    for name in [f"arctune{module}" for module in [*MODULES, *OPTIONAL_MODULES]]:
        if name in _absent_modules() or not importlib.util.find_spec(name):
            continue
        module = importlib.import_module(name)
        for member in module.__all__:
            value, path = getattr(module, member), f"{name}.{member}"
            first = seen.setdefault(id(value), path) if callable(value) else path
            lines.update(_facts(path, value) if first == path else [f"{path} is {first}"])
    for setting in dataclasses.fields(Settings):
        lines.add(f"arctune.finetune({setting.name}={setting.default!r})")
    for op, signature in OPS.items():
        for side in ("inputs", "outputs"):
            for place, tensor in enumerate(getattr(signature, side)):
                lines.add(f"op {op} {side}[{place}] {tensor}{'?' * (tensor in signature.optional)}")
        lines.update(f"op {op} {key}={value!r}" for key, value in signature.defaults.items())
    for command, parser in command_parsers().items():
        lines.update(_flags(command, parser))
    return lines


def pinned():
    return set(PINNED.read_text(encoding="utf-8").splitlines())


def test_nothing_has_gone_or_changed():
    gone = [line for line in pinned() - surface() if not line.startswith(_absent_modules())]
    assert not gone, "users rely on these:\n" + "\n".join(sorted(gone))


def test_nothing_is_public_by_accident():
    new = "\n".join(sorted(surface() - pinned()))
    assert not new, f"make these private, or run `python tests/test_public.py`:\n{new}"


def test_no_module_with_a_public_list_is_overlooked():
    root = Path(arctune.__file__).parent
    listing = [
        p for p in [*root.glob("*.py"), *root.glob("*/__init__.py")] if "__all__" in p.read_text()
    ]
    names = {p.parent.name if p.stem == "__init__" else p.stem for p in listing} - {"arctune"}
    assert {f".{name}" for name in names} <= {*MODULES, *OPTIONAL_MODULES}


def test_a_renamed_moved_or_changed_argument_loses_its_line():
    released = set(_facts("f", lambda a, b=1, *, c=2: None))
    assert released < set(_facts("f", lambda a, b=1, d=0, *, e=3, c=2: None))
    for other in (
        lambda z, b=1, *, c=2: 0,
        lambda a, d=0, b=1, *, c=2: 0,
        lambda a, *, b=1, c=2: 0,
        lambda a, b=1, *, c=3: 0,
    ):
        assert released - set(_facts("f", other))


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_flags_without_a_command(flag, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([flag])
    assert "arctune" in capsys.readouterr().out


if __name__ == "__main__":
    added = surface() - pinned()
    PINNED.write_text("\n".join(sorted(added | pinned())) + "\n", encoding="utf-8")
    print("\n".join(sorted(added)) or "Nothing is new.")
