"""What the doctor makes of each state of a machine."""

import json
import shlex
import sys
import tomllib
from importlib import metadata

import pytest

from arctune.doctor import commands, core, extras, gpus
from support import REPOSITORY

PIP = f"{shlex.quote(sys.executable)} -m pip"
CPU = {"file": "f", "version": "1.30.0", "providers": ["CPUExecutionProvider"], "cuda": ""}
GPU = CPU | {"providers": ["CUDAExecutionProvider"], "cuda": "13.0"}
BOTH = {"onnxruntime": "1.30.0", "onnxruntime-gpu": "1.30.0"}
KERNELS = {"isa": "avx2", "architectures": [90]}


@pytest.fixture(autouse=True)
def usual_install(monkeypatch):
    monkeypatch.delenv("ARCTUNE_LIBRARY_DIR", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(commands, "_has_pip", lambda: True)
    monkeypatch.setattr(commands, "source_tree", lambda: REPOSITORY)


def driver(cuda=13, capability=90):
    return {"cuda": [cuda, 0], "gpus": [{"name": "G", "capability": capability}]}


def check_gpu(on=None, runtime=GPU, library=KERNELS, **trials):
    def probe(name, *_):
        return trials.get(name, {})

    return gpus.check_gpu(0, on or driver(), runtime, library, ["onnxruntime-gpu"], probe)


@pytest.mark.parametrize(
    ("gpu", "kept"),
    [
        (None, "'onnxruntime>=1.23'"),
        (driver(13), "'onnxruntime-gpu[cuda,cudnn]>=1.28'"),
        (driver(12), "'onnxruntime-gpu[cuda,cudnn]>=1.23,<1.27'"),
        (driver(13, capability=61), "'onnxruntime>=1.23'"),
    ],
)
def test_of_two_runtimes_the_one_that_suits_the_machine_stays(gpu, kept):
    found = core.check_runtime(GPU, BOTH, gpus.suitable_runtime(gpu or {}))
    assert (found.status, "over each other" in found.detail) == ("problem", True)
    assert found.fix == f"{PIP} uninstall -y onnxruntime onnxruntime-gpu && {PIP} install {kept}"


def test_a_runtime_that_is_too_old():
    found = core.check_runtime(CPU | {"version": "1.9.0"}, {"onnxruntime": "1.9.0"}, None)
    assert (found.status, "too old" in found.detail) == ("problem", True)


def test_a_sound_gpu():
    assert [each.status for each in check_gpu()] == ["ok"]


@pytest.mark.parametrize(
    ("state", "says", "fix"),
    [
        ({"runtime": CPU}, "for the CPU only", "install 'onnxruntime-gpu[cuda,cudnn]>=1.28'"),
        ({"on": driver(12)}, "too old for this ONNX Runtime", "<1.27"),
        ({"library": {"architectures": []}}, "no CUDA kernels", "CMAKE_CUDA_ARCHITECTURES=90 "),
        (
            {"on": driver(capability=86), "cuda_kernels": {"error": "has no kernels for GPU 0"}},
            "are for sm_90",
            "CMAKE_CUDA_ARCHITECTURES=86 ",
        ),
        (
            {"cuda_provider": {"error": "no provider", "missing": ["libcudnn.so.9"]}},
            "lacks libcudnn.so.9",
            "'onnxruntime-gpu[cuda,cudnn]==1.30.0'",
        ),
        ({"session": {"error": "its result is wrong"}}, "is wrong", "--force-reinstall"),
    ],
)
def test_a_gpu_that_cannot_be_used(state, says, fix):
    (found,) = check_gpu(**state)
    assert found.status == "problem"
    assert says in found.detail
    assert fix in found.fix


@pytest.mark.parametrize(
    ("facts", "has_card", "status"),
    [
        ({"error": "libcuda.so.1: No such file or directory"}, False, "absent"),
        ({"error": "libcuda.so.1: No such file or directory"}, True, "warning"),
        ({"error": "mismatch", "status": 803}, True, "problem"),
        ({"error": "the trial crashed"}, True, "problem"),
        (driver(11), True, "problem"),
        (driver(13), True, "ok"),
    ],
)
def test_drivers(facts, has_card, status):
    assert gpus.check_driver(facts, has_card).status == status


def test_arctune_is_installed_again_from_where_it_came(monkeypatch, tmp_path):
    def installed_from(**record):
        folder = tmp_path / "arctune-0.1.0.dist-info"
        folder.mkdir(exist_ok=True)
        (folder / "METADATA").write_text("Name: arctune\nVersion: 0.1.0\n")
        (folder / "direct_url.json").write_text(json.dumps(record))
        monkeypatch.setattr(metadata, "distribution", lambda _: metadata.PathDistribution(folder))

    monkeypatch.setattr(commands, "source_tree", lambda: None)
    installed_from(url="file:///src", vcs_info={"vcs": "git", "commit_id": "abc"})
    assert commands.reinstall().endswith(" git+file:///src@abc")

    (folder := tmp_path / "my wheels").mkdir()
    cpu, cuda = folder / "arctune-0.1.0-py3-none-any.whl", folder / "arctune-0.1.0+cu130-py3.whl"
    cpu.touch()
    installed_from(url=cpu.as_uri())
    assert shlex.split(commands.reinstall())[-1] == str(cpu)
    assert "PATH/TO/arctune  # name your clone" in commands.reinstall([90])
    cuda.touch()
    assert shlex.split(commands.reinstall([90]))[-1] == str(cuda)


def test_the_requirements_are_those_of_the_package():
    declared = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    declared = {name: set(each) for name, each in declared["optional-dependencies"].items()}
    assert declared["cpu"] == {commands.CPU_RUNTIME}
    assert declared["tensorrt"] == set(extras.TENSORRT.values())
    for name, (_, modules) in extras.EXTRAS.items():
        assert declared[name] == {each for group in modules.values() for each in group}
