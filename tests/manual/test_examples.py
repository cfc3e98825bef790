"""The manual's examples run as they stand. `pages.py` has the convention."""

import argparse
import importlib
import importlib.util
import pickle
import subprocess

import pytest

from arctune import SetupError
from arctune.runtime.devices import cuda_obstacle
from arctune.tensorrt.module import import_tensorrt
from manual.pages import FENCE, PAGES, arctune_commands, examples_in, text_of
from manual.running import run_script
from support.commands import command_parsers
from support.isolation import isolated
from support.ranks import run_ranks

_PRELUDE = (
    "from manual.running import shell as _shell; import pickle as _pickle, pathlib as _pathlib; "
    "globals().update(_pickle.loads(_pathlib.Path('.variables').read_bytes()))"
)
EXAMPLES = {page: examples_in(text_of(page)) for page in PAGES}


def is_present(need):
    if need == "gpu":
        return not cuda_obstacle()
    if need != "tensorrt":
        return importlib.util.find_spec(need) is not None
    try:
        return hasattr(import_tensorrt(), "Builder")
    except SetupError:
        return False


def run_examples(examples, folder, variables=None, ranks=None):
    """As one script, in which each example keeps its line numbers."""
    lines = [_PRELUDE]
    for example in examples:
        code = example.code if example.language == "python" else f"_shell({example.code!r})"
        lines += [""] * (example.line - 1 - len(lines)) + code.splitlines()
    script = folder / "_examples.py"
    script.write_text("\n".join(lines) + "\n", encoding="utf-8")
    (folder / ".variables").write_bytes(pickle.dumps(variables or {}))
    if not ranks:
        return isolated(run_script, script)
    done = run_ranks(ranks, "-m", "mpi4py", script)
    assert done.returncode == 0, done.stderr


def _runs():
    for page, examples in EXAMPLES.items():
        if any(example.runs for example in examples):
            yield pytest.param(page, False, id=page)
        if any("gpu" in example.needs for example in examples):
            yield pytest.param(page, True, id=f"{page}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "on_gpu"), list(_runs()))
def test_examples_run(page, on_gpu, tmp_path, monkeypatch):
    wanted = [e for e in EXAMPLES[page] if e.runs and (on_gpu or "gpu" not in e.needs)]
    absent = {need for example in wanted for need in example.needs if not is_present(need)}
    possible = [example for example in wanted if absent.isdisjoint(example.needs)]
    monkeypatch.chdir(tmp_path)
    if possible:
        name = f"manual.stand_ins.{page}"
        stand_ins = importlib.util.find_spec(name) and importlib.import_module(name)
        variables = stand_ins and stand_ins.prepare()
        run_examples(possible, tmp_path, variables, getattr(stand_ins, "RANKS", None))
    if absent:
        needs = ", ".join(sorted(absent))
        pytest.skip(f"{len(possible)} of {len(wanted)} examples ran; the others need {needs}")


@pytest.mark.parametrize(
    "example",
    [
        "```python\nassert 1 == 2\n```",
        "```sh\narctune inspect absent.onnx\n```",
        "```sh\nfalse | cat\ntrue\n```",
    ],
)
def test_a_failing_example_is_noticed_on_its_line(example, tmp_path):
    with pytest.raises(pytest.fail.Exception, match=r'_examples.py", line 4,'):
        run_examples(examples_in(f"# Title\n\n{example}\n"), tmp_path)


def check_arguments(arguments):
    if arguments[0].startswith("-"):
        return
    parser = command_parsers()[arguments[0]]
    if "..." in arguments:
        for action in parser._actions:
            action.required = False
    parser.allow_abbrev = parser.exit_on_error = False
    parser.parse_intermixed_args([word for word in arguments[1:] if word != "..."])


@pytest.mark.parametrize("page", PAGES)
def test_examples_are_well_formed_even_if_not_run(page):
    languages = {block["language"] for block in FENCE.finditer(text_of(page))}
    assert not languages & {"bash", "console", "py", "shell"}, "only python and sh blocks are run"
    for example in EXAMPLES[page]:
        if example.language == "python":
            compile("\n" * (example.line - 1) + example.code, PAGES[page], "exec")
            continue
        subprocess.run(["bash", "-n"], input=example.code, text=True, check=True)
        for arguments in arctune_commands(example.code):
            check_arguments(arguments)


def test_a_wrong_flag_is_noticed_under_a_launcher():
    (arguments,) = arctune_commands("mpiexec -n 2 arctune finetune ... \\\n --devise cuda > log")
    assert arguments == ["finetune", "...", "--devise", "cuda"]
    with pytest.raises((SystemExit, argparse.ArgumentError)):
        check_arguments(arguments)
