"""What a missing package's message tells the user to run."""

import importlib
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from arctune import SetupError
from arctune.runtime.collectives import import_mpi
from arctune.utils.extras import EXTRAS, install_advice

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("extra", EXTRAS)
def test_the_advice_installs_what_the_extra_declares(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pip, install, *packages = shlex.split(install_advice(extra).split("`")[1])
    assert (pip, install) == ("pip", "install")
    assert set(packages) == set(project["optional-dependencies"][extra])


def test_torch_and_mpi_name_their_packages(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.delitem(sys.modules, "arctune.torch", raising=False)
    with pytest.raises(SetupError, match="pip install 'torch>="):
        importlib.import_module("arctune.torch")
    with pytest.raises(SetupError, match="pip install 'mpi4py>="):
        import_mpi()


def test_nothing_asks_an_index_for_arctune():
    by_name = re.compile(r"""pip install (-\S+ )*["']?arctune\b(?!\S* @ )""")
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("pyplugins/**/*.py")]
    assert [path for path in files if by_name.search(path.read_text())] == []
