"""Finding, caching and copying converted models. tests/export runs the real worker."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from arctune import ArctuneError, InputError, SetupError
from arctune.cli import main
from arctune.data import conversions, find_backbone, pretrained
from arctune.data.backbones import ModelFiles
from arctune.data.modalities.text import tokenizer_file
from arctune.model.sources import backbone_files, check_not_backbone
from support import training

# Its model is the source's weights, and it counts its runs beside the cache.
WORKER = """
import os, shutil, sys, time
source, out = sys.argv[1:]
open(os.environ["ARCTUNE_CACHE"] + ".runs", "a").write("x")
shutil.copy(source + "/model.safetensors", out + "/model.onnx")
{midway}
open(out + "/tokenizer.json", "w").write("{{}}")
open(out + "/conversion.json", "w").write('{{"largest_error": 1e-6}}')
"""
FILES = {"config.json": '{"model_type": "bert"}', "model.safetensors": "weights"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(autouse=True)
def worker(tmp_path, monkeypatch):
    monkeypatch.setenv("ARCTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (runs := tmp_path / "cache.runs").touch()
    state = SimpleNamespace(installed=True, runs=lambda: len(runs.read_text()))
    state.does = lambda midway: monkeypatch.setattr(
        conversions, "_WORKER", ("-S", "-c", WORKER.format(midway=midway))
    )
    state.does("")
    real, extra = importlib.util.find_spec, ("torch", "onnxscript", "transformers", "timm")
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: state.installed if n in extra else real(n, *a)
    )
    return state


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "bert", FILES)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The client, for a repository whose `commits` hold these files."""
    hub = SimpleNamespace(commits={"c1": dict(FILES)}, refs={None: "c1"}, fetched=set())
    hub.online = True

    def snapshot_download(_, allow_patterns, tqdm_class, revision=None):
        commit = hub.refs.get(revision, revision)
        files = hub.commits[commit] if hub.online else {}
        wanted = {n: t for n, t in files.items() if any(fnmatch(n, p) for p in allow_patterns)}
        hub.fetched.update(wanted)
        return write(tmp_path / "snapshots" / commit, wanted)

    def list_repo_files(_, revision=None):
        if not hub.online:
            raise ConnectionError
        return list(hub.commits[hub.refs.get(revision, revision)])

    hub.snapshot_download, hub.list_repo_files = snapshot_download, list_repo_files
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    return hub


def entries():
    return [path.name for path in conversions.cache_folder().iterdir() if path.is_dir()]


def test_an_id_is_converted_once_and_then_needs_no_network_and_no_extra(hub, worker):
    hub.commits["c1"] |= dict.fromkeys(("pytorch_model.bin", "modeling.py", "tf_model.h5"), "")
    model = find_backbone("owner/name")
    assert model.read_text() == "weights" and hub.fetched == set(FILES)
    hub.online = worker.installed = False
    assert find_backbone("owner/name") == find_backbone("owner/name@c1") == model
    assert ModelFiles("owner/name").find("tokenizer.json") == model.with_name("tokenizer.json")
    assert json.loads(model.with_name("conversion.json").read_text())["commit"] == "c1"
    assert worker.runs() == 1


@pytest.mark.parametrize("file", ["onnx/model.onnx", "model.onnx", "exports/encoder.onnx"])
def test_a_published_onnx_file_is_preferred(hub, worker, file):
    hub.commits["c1"][file] = "published"
    assert find_backbone("owner/name").read_text() == "published"
    assert worker.runs() == 0 and "model.safetensors" not in hub.fetched


@pytest.mark.parametrize("file", ["model.safetensors", "onnx/model.onnx"])
@pytest.mark.parametrize("pin", ["v1.0", "refs/pr/7"])
def test_a_revision_is_pinned(hub, file, pin):
    hub.commits = {"c1": FILES | {file: "old"}, "c2": FILES | {file: "new"}}
    hub.refs = {None: "c2", pin: "c1"}
    assert find_backbone("owner/name").read_text() == "new"
    assert find_backbone(f"owner/name@{pin}").read_text() == "old"
    if file.endswith(".onnx"):
        assert find_backbone(f"owner/name@{pin}/{file}").read_text() == "old"


def test_asking_for_a_tokenizer_converts_nothing(hub, worker):
    hub.commits["c1"]["tokenizer.json"] = "published"
    assert ModelFiles("owner/name").find("tokenizer.json").read_text() == "published"
    assert worker.runs() == 0


def test_a_tokenizer_given_apart_stays_the_published_one_after_a_conversion(hub):
    hub.commits["c1"]["tokenizer.json"] = "published"
    find_backbone("owner/name")
    assert tokenizer_file("owner/name", None).read_text() == "{}"
    assert tokenizer_file("other.onnx", "owner/name").read_text() == "published"


@pytest.mark.parametrize("name", ["owner/name@c1", "owner/name@refs/pr/7"])
def test_without_the_extra_the_message_has_both_commands(hub, worker, name):
    worker.installed, hub.refs["refs/pr/7"] = False, "c1"
    commands = rf"(?s)`pip install 'torch>=.*timm.*`arctune convert {name} --out name-onnx`"
    with pytest.raises(SetupError, match=commands):
        find_backbone(name)
    assert hub.fetched == {"config.json"}


def modules(kind, path=""):
    return {"modules.json": json.dumps([{"type": kind, "path": path}])}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": '{"model_type": "bert", "auto_map": {"AutoModel": "a.B"}}'}, "never runs"),
        (modules("custom.Transformer"), "first module is custom.Transformer"),
        (modules("sentence_transformers.models.Transformer", "../up"), "inside the model's folder"),
        ({"model.safetensors.index.json": '{"metadata": {"total_size": 16e9}}'}, r"14\.9 GiB"),
        ({"config.json": "{}"}, "no .onnx file, and no config.json of"),
        ({"config.json": "{"}, "cannot read .*config.json"),
    ],
)
def test_what_the_settings_rule_out_is_refused_before_the_weights_come(hub, files, message):
    hub.commits["c1"] |= files
    with pytest.raises(InputError, match=message):
        find_backbone("owner/name")
    assert "model.safetensors" not in hub.fetched


def test_other_kinds_of_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "model.pkl")
    with pytest.raises(InputError, match=r"neither model\.safetensors nor"):
        find_backbone(folder)


def test_a_folder_counts_by_its_contents(folder, worker):
    model = find_backbone(folder)
    assert find_backbone(shutil.copytree(folder, "runs/bert@v2")) == model and worker.runs() == 1
    before = (weights := folder / "model.safetensors").stat()
    weights.write_text("retuned")  # the same size
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert find_backbone(folder).read_text() == "retuned"
    assert {path.name for path in folder.iterdir()} == set(FILES)
    assert {folder / name for name in FILES} <= set(backbone_files(folder, None))


def test_an_entry_that_lost_its_model_is_made_again(folder):
    find_backbone(folder).unlink()
    assert find_backbone(folder).read_text() == "weights"


def test_concurrent_callers_share_one_conversion(folder, worker):
    worker.does("time.sleep(0.3)")

    def files(_):
        return sorted(path.name for path in find_backbone(folder).parent.iterdir())

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(files, range(3)))
    assert found == [["conversion.json", "model.onnx", "tokenizer.json"]] * 3
    assert worker.runs() == 1


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [
        (pretrained.REFUSED, InputError, "cannot be converted: why"),
        (pretrained.BROKEN_SETUP, SetupError, "why. .*pip install"),
    ],
)
def test_a_workers_failure_is_passed_on(folder, worker, status, error, message):
    worker.does(f"print('why'); sys.exit({status})")
    with pytest.raises(error, match=message):
        find_backbone(folder)


def test_a_worker_that_dies_leaves_nothing(folder, worker):
    worker.does("os.kill(os.getpid(), 9)")
    with pytest.raises(ArctuneError, match=r"stopped \(Killed\)"):
        find_backbone(folder)
    assert entries() == []


def test_a_caller_that_is_killed_leaves_no_entry(folder):
    command = ("-S", "-c", WORKER.format(midway="os.kill(os.getppid(), 9); sys.exit()"))
    script = (
        "from pathlib import Path; from arctune.data import conversions as c;"
        f"c._WORKER, c._prepare = {command!r}, id; c.converted(c.Source.local('', Path('bert')))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert [name.endswith(".draft") for name in entries()] == [True]
    model = find_backbone(folder)
    assert entries() == [model.parent.name] and model.with_name("tokenizer.json").exists()


def test_a_cache_that_cannot_be_written_is_named(folder, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(ArctuneError, match="ARCTUNE_CACHE names another folder"):
        find_backbone(folder)


def test_a_full_disk_is_not_blamed_on_the_model(folder, monkeypatch):
    script = (
        "import runpy, sys, types;"
        "convert = lambda *_: (print('chatter'), open('/dev/full', 'wb', 0).write(b'x'));"
        "name = 'arctune.importers.pretrained';"
        "sys.modules[name + '.conversion'] = types.SimpleNamespace(convert=convert);"
        "runpy.run_module(name, run_name='__main__')"
    )
    monkeypatch.setattr(conversions, "_WORKER", ("-c", script))
    with pytest.raises(ArctuneError, match=r"backbones-1: No space left on device\. ARCTUNE_CACHE"):
        find_backbone(folder)
    assert entries() == []


@pytest.mark.parametrize(
    ("has", "out", "refused"),
    [
        ((), "m.onnx", True),
        ((), "onnx/m.onnx", True),
        ((), "runs/m.onnx", False),
        ((), "report.json", False),
        (("encoder.onnx",), "model.onnx", True),
        (("model.onnx",), "onnx/model.onnx", True),
        (("model.onnx",), "m.onnx", False),
    ],
)
def test_an_output_cannot_become_its_folders_backbone(folder, has, out, refused):
    write(folder, dict.fromkeys(has, "published"))
    with pytest.raises(InputError, match="would take it for") if refused else nullcontext():
        check_not_backbone([None, folder / out], "bert")


def test_convert_keeps_the_empty_folder_that_it_is_run_in(folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir("out")
    assert main(["convert", str(folder), "--out", "."]) == 0
    assert Path("model.onnx").read_text() == "weights"
    assert "by at most 1e-06" in capsys.readouterr().out


def test_convert_can_be_repeated_after_a_failure(folder, tmp_path, monkeypatch, capsys):
    write(tmp_path / "out", {".model.onnx.12345678.draft/config.json": "of a killed run"})
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", lambda *_: Path("/dev/full").write_bytes(b"x"))
        assert main(["convert", "bert", "--out", "out"]) == 1
    assert "Cannot write out/model.onnx: No space" in capsys.readouterr().err
    assert main(["convert", "bert", "--out", "out"]) == 0


def test_convert_writes_a_new_folder_and_replaces_nothing(folder, tmp_path, capsys):
    assert main(["convert", "bert", "--out", "out"]) == 0
    assert find_backbone("out").read_text() == "weights"
    assert (tmp_path / "out" / "tokenizer.json").exists()
    for taken in ("out", "bert", "bert/config.json"):
        assert main(["convert", "bert", "--out", taken]) == 1
        assert "is not an empty folder" in capsys.readouterr().err


def test_convert_copies_a_published_model_with_its_data(folder, tmp_path, worker):
    (folder / "onnx").mkdir()
    path, external = folder / "onnx" / "encoder.onnx", {"location": "w", "size_threshold": 0}
    onnx.save(training.cnn(), path, save_as_external_data=True, **external)
    assert main(["convert", "bert", "--out", "out"]) == 0
    assert {p.name for p in (tmp_path / "out").iterdir()} == {"model.onnx", "w", "config.json"}
    assert onnx.load(tmp_path / "out" / "model.onnx") == onnx.load(path) and worker.runs() == 0
