"""The examples in the manual."""

import importlib.util
import re
import sys

import pytest

from support import REPOSITORY


@pytest.mark.parametrize("page", ["ops", "python"])
def test_examples_run(page, tmp_path, monkeypatch):
    text = (REPOSITORY / "docs" / f"{page}.md").read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert any("assert" in example for example in examples)
    # A real module, because onnxscript reads a function's source.
    path = tmp_path / "examples.py"
    path.write_text("\n".join(examples), encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[spec.name])
