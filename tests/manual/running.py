"""Runs examples."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

from arctune.cli import main

_INSTALLS = re.compile(r"(\w+=\S+ +)*(pip|make|python3 -m venv)\b")
_PLAIN_CALL = re.compile(r"arctune [^$`|&;<>*~]*")


def run_script(path):
    """In its own folder, and in a process that is not used again."""
    os.chdir(path.parent)
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    runpy.run_path(str(path), run_name="__main__")


def shell(script):
    lines = [line.strip() for line in script.replace("\\\n", " ").splitlines()]
    lines = [line for line in lines if line and not _INSTALLS.match(line)]
    if all(map(_PLAIN_CALL.fullmatch, lines)):  # saves starting Python for each
        for line in lines:
            try:
                status = main(shlex.split(line, comments=True)[1:])
            except SystemExit as stop:  # as after --version
                status = stop.code
            assert status == 0, line
        return
    function = 'arctune() { python -m arctune "$@"; }'
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(
        ["bash", "-euo", "pipefail", "-c", "\n".join([function, *lines])],
        env={**os.environ, "PATH": path},
        check=True,
    )
