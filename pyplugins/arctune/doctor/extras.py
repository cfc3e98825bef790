"""The optional packages."""

import importlib.util
import re
from collections.abc import Callable
from pathlib import Path

from arctune.doctor import commands
from arctune.doctor.findings import Facts, Finding, installed_version, release_of
from arctune.tensorrt.module import REQUIREMENT
from arctune.utils import extras

EXTRAS = {name: extra for name, extra in extras.EXTRAS.items() if name != "demo"}
TENSORRT = {"tensorrt": REQUIREMENT}
_PYCUDA = "pycuda>=2025.1"
_PADDLE = ("paddlepaddle", "paddle2onnx", "setuptools", "packaging")


def _is_there(module: str) -> bool:
    spec = importlib.util.find_spec(module.partition(".")[0])
    return bool(spec and spec.origin)  # A bare folder of that name has no origin.


def _name(requirement: str) -> str:
    return re.split("[<>=]", requirement)[0]


def check_extra(name: str, has_library: bool, probe: Callable[..., Facts]) -> Finding:
    purpose, modules = EXTRAS[name]
    requirements = extras.requirements(name)
    versions = {each: v for each in requirements if (v := installed_version(_name(each)))}
    listed = ", ".join(f"{_name(each)} {version}" for each, version in versions.items())
    install = commands.pip("install", *requirements)
    replace = commands.replace(list(map(_name, versions)), *requirements)
    if missing := [group[0] for module, group in modules.items() if not _is_there(module)]:
        if lost := [_name(each) for each in missing if each in versions]:
            return Finding(name, "problem", f"{lost[0]} has lost its files", replace)
        return Finding(name, "absent", f"for {purpose}", install)
    for each, version in versions.items():
        if release_of(version) < release_of(each.removeprefix(_name(each)).partition(",")[0]):
            return Finding(name, "warning", f"{listed}: arctune needs {each}", install)
    if name == "torch" and not has_library:
        return Finding(name, "untested", f"{listed}: mend the library first")
    if error := probe("extra", name, *modules).get("error"):
        return Finding(name, "problem", f"{listed}: {error.partition('. Run ')[0]}", replace)
    return Finding(name, "ok", listed)


def check_tensorrt(has_gpu: bool, is_ready: bool, probe: Callable[..., Facts]) -> Finding:
    """`is_ready` says that the GPU works without TensorRT."""
    name, install = "tensorrt", commands.pip("install", *TENSORRT.values())
    modules = [m for m in ("tensorrt", "tensorrt_rtx", "tensorrt_lean") if _is_there(m)]
    if not modules:
        detail = "for TensorRT engines" + ", which need a GPU" * (not has_gpu)
        return Finding(name, "absent", detail, install if has_gpu else None)
    facts = probe("tensorrt")
    if "error" not in facts:
        detail = f"{facts['release']} ran MarginCrossEntropy correctly in an engine"
        return Finding(name, "ok", detail)
    error = facts["error"].partition(". Run ")[0]
    if "release" not in facts:
        return Finding(name, "problem", error, commands.replace(modules[:1], *TENSORRT.values()))
    can = "builds engines" if facts.get("builds") else "loads"
    if not is_ready:
        return Finding(
            name, "untested", f"{facts['release']} {can}; running one needs a working GPU"
        )
    if facts.get("builds") and not _is_there("pycuda"):
        detail = f"{facts['release']} builds engines; running one needs pycuda and a CUDA toolkit"
        return Finding(name, "absent", detail, commands.pip("install", _PYCUDA))
    if modules == ["tensorrt_lean"]:
        return Finding(name, "untested", f"{facts['release']} loads, and builds no engine", install)
    return Finding(name, "problem", error, commands.pip("install", "--upgrade", *TENSORRT.values()))


def check_provider(probe: Callable[..., Facts]) -> Finding:
    """ONNX Runtime's TensorRT provider, which takes one major release of TensorRT only."""
    name, facts = "ort-tensorrt", probe("tensorrt_provider")
    error = facts.get("error", "").partition(". Run ")[0]
    if "requirement" not in facts:
        return Finding(name, "untested", error or "the provider's library was not found")
    fix = commands.replace(facts["installed"], facts["requirement"])
    if error and facts["installed"]:
        return Finding(name, "problem", error, fix)
    if error:
        return Finding(name, "absent", "for ONNX Runtime's TensorRT provider", fix)
    detail = f"ONNX Runtime's provider finds TensorRT {facts['version']}"
    if not facts["has_plugins"]:
        fix = commands.reinstall(from_source=True, TENSORRT_ROOT="PATH/TO/TensorRT")
        return Finding(name, "absent", f"{detail}; arctune's ops need the plugin library", fix)
    return Finding(name, "ok", detail)


def check_paddle(probe: Callable[..., Facts]) -> Finding:
    """paddle2onnx pins an older onnx than arctune's, so Paddle has an environment of its own."""
    python = Path("paddle-env/bin/python")
    install = (
        f"{commands.python()} -m venv paddle-env && {python} -m pip install {' '.join(_PADDLE)}"
    )
    if _is_there("paddle") and _is_there("paddle2onnx"):
        if error := probe("extra", "paddle", "paddle", "paddle2onnx").get("error"):
            return Finding("paddle", "warning", f"does not work here: {error}", install)
        return Finding("paddle", "ok", f"paddlepaddle {installed_version('paddlepaddle')}")
    if any(python.parents[1].glob("lib/*/site-packages/paddle2onnx")):
        return Finding("paddle", "untested", "is in ./paddle-env; import with --python paddle-env")
    return Finding(
        "paddle", "absent", "for import-paddle, which then takes --python paddle-env", install
    )
