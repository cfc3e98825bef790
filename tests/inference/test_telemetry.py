"""Importing arctune turns telemetry off. Stand-ins take the libraries' places."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from arctune.utils.telemetry import disable_telemetry

NAMES = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY")


def test_the_variables_are_set_before_the_libraries_load():
    code = (
        "import os, sys, arctune;"
        "assert not {'onnxruntime', 'huggingface_hub'} & sys.modules.keys();"
        f"assert [os.environ[name] for name in {NAMES}] == ['1', '1']"
    )
    environment = {name: value for name, value in os.environ.items() if name not in NAMES}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.parametrize(("chosen", "disabled"), [("", True), ("1", True), ("0", False)])
def test_libraries_that_were_loaded_first_follow_the_users_choice(monkeypatch, chosen, disabled):
    calls, hub = [], SimpleNamespace(HF_HUB_DISABLE_TELEMETRY=False)
    runtime = SimpleNamespace(disable_telemetry_events=lambda: calls.append(True))
    monkeypatch.setitem(sys.modules, "onnxruntime", runtime)
    monkeypatch.setitem(sys.modules, "huggingface_hub.constants", hub)
    for name in NAMES:
        monkeypatch.setenv(name, chosen)
    disable_telemetry()
    assert bool(calls) == hub.HF_HUB_DISABLE_TELEMETRY == disabled
    assert [os.environ[name] for name in NAMES] == [chosen or "1"] * 2
