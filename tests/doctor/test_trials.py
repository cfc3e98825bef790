"""The doctor on real installs: this one, and broken ones made of a few files."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import arctune
from arctune.cli import main
from arctune.doctor import core, extras, isolation, probes
from arctune.doctor.isolation import probe
from arctune.runtime import native


def doctor(capsys, monkeypatch):
    monkeypatch.setattr(extras, "EXTRAS", {})  # Importing PyTorch takes seconds.
    monkeypatch.setattr(extras, "_is_there", lambda module: False)
    status = main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    return status, report, {each["name"]: each for each in report["checks"]}


def record(folder, package):
    info = folder / f"{package.replace('-', '_')}-1.30.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: 1.30.0\n")
    (info / "RECORD").write_text("onnxruntime/__init__.py,,\n")


def test_an_op_runs_on_this_machine(device, capsys, monkeypatch):
    status, report, checks = doctor(capsys, monkeypatch)
    assert checks[device]["status"] == "ok", json.dumps(report, indent=1)
    assert (status == 0) == report["ok"] == (not report["fixes"])


def test_a_runtime_that_crashes_does_not_stop_the_doctor(tmp_path, capsys, monkeypatch):
    (tmp_path / "onnxruntime").mkdir()
    (tmp_path / "onnxruntime/__init__.py").write_text("import os; os.kill(os.getpid(), 9)")
    record(tmp_path, "onnxruntime")
    monkeypatch.syspath_prepend(tmp_path)
    status, report, checks = doctor(capsys, monkeypatch)
    assert (status, report["runs"]) == (3, False)
    assert "crashed (Killed)" in checks["onnxruntime"]["detail"]
    assert checks["library"]["status"] != "problem"
    assert "uninstall" in report["fixes"][0]

    record(tmp_path, "onnxruntime-gpu")
    (tmp_path / "onnxruntime/__init__.py").unlink()
    assert list(core.runtime_packages()) == ["onnxruntime", "onnxruntime-gpu"]


def test_a_runtime_that_lost_its_files(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime").mkdir()
    (tmp_path / "onnxruntime/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    facts = probe("onnxruntime")
    assert "lost its files" in core.check_runtime(facts, {"onnxruntime-gpu": "1.30.0"}, None).detail
    assert core.check_runtime(facts, core.runtime_packages(), None).fix.startswith("mv ")


def test_the_doctor_loads_no_runtime_itself():
    code = "import sys, arctune.cli.doctor; sys.exit('onnxruntime' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_trial_that_hangs(monkeypatch):
    monkeypatch.setattr(isolation, "SECONDS", 0.01)
    assert "did not end" in probe("library")["error"]


def test_a_library_that_is_missing_or_for_another_processor(tmp_path, monkeypatch):
    copy = Path(shutil.copy(arctune.library_path(), tmp_path))
    monkeypatch.setenv("ARCTUNE_LIBRARY_DIR", str(tmp_path))
    data = bytearray(copy.read_bytes())
    data[18] = 62 + 183 - data[18]  # x86-64 for aarch64, or the other way
    copy.write_bytes(data)
    found = core.check_library(probe("library"))
    assert "was built for" in found.detail
    assert found.fix == "unset ARCTUNE_LIBRARY_DIR"
    copy.unlink()
    assert "is not in" in core.check_library({}).detail


def test_a_library_from_another_release(monkeypatch):
    described = native.describe()
    del described["ops"][-1]
    monkeypatch.setattr(native, "describe", lambda: described)
    monkeypatch.setattr(native, "op_number", native.op_number.__wrapped__)  # without its cache
    with pytest.raises(arctune.ArctuneError, match="another release"):
        probes.library({})


def test_a_wrong_result_fails_the_trial(monkeypatch):
    call = arctune.call
    monkeypatch.setattr(arctune, "call", lambda *a, **k: [x * 1.001 for x in call(*a, **k)])
    with pytest.raises(arctune.ArctuneError, match="result is wrong"):
        probes.library({})


def test_an_extra_that_is_there_and_does_not_work(tmp_path, monkeypatch):
    (tmp_path / "tokenizers.py").write_text("class Tokenizer: ...")
    (tmp_path / "huggingface_hub.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    found = extras.check_extra("text", True, probe)
    assert (found.status, "Tokenizer.encode" in found.detail) == ("problem", True)
    assert "'tokenizers>=0.21,<1'" in found.fix
